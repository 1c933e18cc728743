//! What all `list` methods share: filters, pages and masks.

use regex::Regex;
use serde_json::Value;

use super::{
    errors::{Answer, invalid},
    mask::Mask,
};
use crate::{Request, Response};

const PAGE_SIZE: usize = 500;

/// Something that can be read, alone or in a list.
pub(super) trait Resource {
    /// A top-level text field, for filters.
    fn text(&self, field: &str) -> Option<&str>;

    /// The JSON of the chosen fields. The mask's fingerprint can key a cache.
    fn render(&self, mask: &Mask, fingerprint: u64) -> String;
}

impl Resource for Value {
    fn text(&self, field: &str) -> Option<&str> {
        match (self.get(field), field) {
            // A group's member has no name but the one in its link.
            (None, "name") => self["instance"].as_str()?.rsplit('/').next(),
            (value, _) => value?.as_str(),
        }
    }

    fn render(&self, mask: &Mask, _: u64) -> String {
        let mut value = self.clone();
        mask.apply(&mut value);
        value.to_string()
    }
}

/// `schema` has the fields that a mask may choose, spelled as a mask.
pub(super) fn get(request: &Request, schema: &str, resource: &impl Resource) -> Answer {
    let mask = Mask::parse(request.param("fields").as_deref(), schema)?;
    let body = resource.render(&mask, mask.fingerprint());
    Ok(Response::new(200, "application/json", body))
}

/// One page of `resources`, which come sorted by name.
pub(super) fn list<'a, R: Resource + 'a>(
    request: &Request,
    kind: &str,
    schema: &str,
    resources: impl Iterator<Item = &'a R>,
) -> Answer {
    let schema = format!("kind,nextPageToken,items({schema})");
    let mask = Mask::parse(request.param("fields").as_deref(), &schema)?;
    let filter = request.param("filter").unwrap_or_default();
    let terms = terms(&filter).ok_or_else(|| invalid("filter", &filter))?;
    let size = page_size(request)?;
    let after = page_start(request)?;

    let name = |resource: &'a R| resource.text("name").unwrap_or_default();
    let mut matching = resources
        .skip_while(|resource| name(resource) <= after.as_str())
        .filter(|resource| terms.iter().all(|term| term.holds(*resource)));
    let page: Vec<_> = matching.by_ref().take(size).collect();
    let mut fields = Vec::new();
    if mask.within("kind").is_some() {
        fields.push(format!(r#""kind":"{kind}""#));
    }
    if let Some(mask) = mask.within("items").filter(|_| !page.is_empty()) {
        let fingerprint = mask.fingerprint();
        let items: Vec<_> = page
            .iter()
            .map(|item| item.render(mask, fingerprint))
            .collect();
        fields.push(format!(r#""items":[{}]"#, items.join(",")));
    }
    if let (Some(last), Some(_)) = (page.last(), mask.within("nextPageToken"))
        && matching.next().is_some()
    {
        fields.push(format!(r#""nextPageToken":"{}""#, token_after(name(last))));
    }
    let body = format!("{{{}}}", fields.join(","));
    Ok(Response::new(200, "application/json", body))
}

/// The padding makes a client fail that doesn't encode its query.
fn token_after(name: &str) -> String {
    format!("{}+==", hex::encode(name))
}

/// The first half of the page `whole`, which may be nothing, and a token for the rest.
pub(super) fn cut_short(request: &Request, whole: &Response) -> Option<Response> {
    let mut page = first_half(whole)?;
    let after = match page["items"].as_array().and_then(|items| items.last()) {
        Some(last) => last.text("name")?.to_owned(),
        // Another token for the same place: `!` sorts before all that a name may hold.
        None => page_start(request).ok()? + "!",
    };
    if (request.param("fields")).is_none_or(|fields| fields.contains("nextPageToken")) {
        page["nextPageToken"] = token_after(&after).into();
    }
    Some(Response::json(200, &page))
}

/// The page `whole` without its second half, and with no sign of that.
pub(super) fn first_half(whole: &Response) -> Option<Value> {
    let body = Some(&whole.body).filter(|_| whole.status == 200)?;
    let mut page: serde_json::Map<_, _> = serde_json::from_slice(body).ok()?;
    if let Some(Value::Array(mut items)) = page.remove("items").filter(|all| !all[1].is_null()) {
        items.truncate(items.len() / 2);
        page.insert("items".to_owned(), items.into());
    }
    Some(page.into())
}

fn page_size(request: &Request) -> Answer<usize> {
    let text = request.param("maxResults").unwrap_or("0".to_owned());
    match text.parse() {
        Ok(0) => Ok(PAGE_SIZE),
        Ok(size @ 1..=PAGE_SIZE) => Ok(size),
        _ => Err(invalid("maxResults", &text)),
    }
}

/// The name after which the page begins.
fn page_start(request: &Request) -> Answer<String> {
    let Some(token) = request.param("pageToken").filter(|t| !t.is_empty()) else {
        return Ok(String::new());
    };
    let bytes = token.strip_suffix("+==").and_then(|t| hex::decode(t).ok());
    let name = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
    name.ok_or_else(|| invalid("pageToken", &token))
}

/// `field eq regex` or `field ne regex`. The other syntax, with `=`, is not simulated.
struct Term<'a> {
    field: &'a str,
    equal: bool,
    pattern: Pattern<'a>,
}

enum Pattern<'a> {
    /// The usual cases, which a regular expression would make slow in a debug build: one text of
    /// each group in turn, and then anything.
    Prefix(Vec<Vec<&'a str>>),
    Regex(Regex),
}

fn terms(filter: &str) -> Option<Vec<Term<'_>>> {
    match filter.strip_prefix('(') {
        _ if filter.is_empty() => Some(Vec::new()),
        Some(several) => (several.strip_suffix(')')?.split(") (").map(term)).collect(),
        None => Some(vec![term(filter)?]),
    }
}

fn term(text: &str) -> Option<Term<'_>> {
    let (field, rest) = text.split_once(' ')?;
    let (operator, literal) = rest.split_once(' ')?;
    let literal = literal.trim_matches(['"', '\'']);
    let pattern = match literal.strip_suffix(".*").and_then(groups) {
        Some(groups) => Pattern::Prefix(groups),
        None => Pattern::Regex(Regex::new(&format!("^(?:{literal})$")).ok()?),
    };
    matches!(operator, "eq" | "ne").then_some(Term {
        field,
        equal: operator == "eq",
        pattern,
    })
}

/// Splits a pattern of only plain text, `(a|b)` and `(a|b)?`.
fn groups(mut pattern: &str) -> Option<Vec<Vec<&str>>> {
    let mut groups = Vec::new();
    while let Some(rest) = pattern.strip_prefix('(') {
        let (inside, rest) = rest.split_once(')')?;
        let after_mark = rest.strip_prefix('?');
        groups.push(Vec::from_iter(
            inside.split('|').chain(after_mark.map(|_| "")),
        ));
        pattern = after_mark.unwrap_or(rest);
    }
    groups.push(vec![pattern]);
    let is_plain = |text: &&str| text.chars().all(|c| c.is_alphanumeric() || c == '-');
    groups.iter().flatten().all(is_plain).then_some(groups)
}

fn starts_with(value: &str, groups: &[Vec<&str>]) -> bool {
    let Some((first, others)) = groups.split_first() else {
        return true;
    };
    let mut rests = first.iter().filter_map(|text| value.strip_prefix(text));
    rests.any(|rest| starts_with(rest, others))
}

impl Term<'_> {
    fn holds(&self, resource: &impl Resource) -> bool {
        let value = resource.text(self.field).unwrap_or_default();
        let matches = match &self.pattern {
            Pattern::Prefix(groups) => starts_with(value, groups),
            Pattern::Regex(regex) => regex.is_match(value),
        };
        matches == self.equal
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_quick_patterns_match_as_regular_expressions_do() {
        for pattern in ["k8s-.*", "(k8s-fw-|k8s-)?(a1|a2).*", "(k8s-|a)1.*", ".*"] {
            let filter = format!("name eq {pattern}");
            let (quick, whole) = (term(&filter).unwrap(), format!("^(?:{pattern})$"));
            assert!(matches!(quick.pattern, Pattern::Prefix(_)));
            let regex = Regex::new(&whole).unwrap();
            for name in ["a1", "a3", "k8s-a2-hc", "k8s-fw-a1", "k8s-fw-", "xa1", ""] {
                let holds = quick.holds(&json!({"name": name}));
                assert_eq!(holds, regex.is_match(name), "{pattern} {name}");
            }
        }
    }

    #[test]
    fn short_pages_lead_to_every_item_once() {
        let all = ["a", "a-1", "b"].map(|name| json!({"name": name}));
        let (mut query, mut names) = (String::new(), Vec::new());
        for is_short in [true, true, true, false] {
            let request = Request {
                method: hyper::Method::GET,
                origin: String::new(),
                path: String::new(),
                query,
                headers: Default::default(),
                body: Default::default(),
            };
            let mut reply = list(&request, "list", "name", all.iter()).unwrap();
            if is_short {
                reply = cut_short(&request, &reply).unwrap();
            }
            let page: Value = serde_json::from_slice(&reply.body).unwrap();
            names.extend(page["items"].as_array().cloned().unwrap_or_default());
            assert_eq!(page["nextPageToken"].is_string(), is_short);
            let token = page["nextPageToken"].as_str().unwrap_or_default();
            query = format!("pageToken={}", token.replace('+', "%2B"));
        }
        assert_eq!(names, all);
    }
}
