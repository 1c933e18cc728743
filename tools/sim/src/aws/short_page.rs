//! A listing cut short. AWS may end a page anywhere, even before its first item, but then says
//! where to go on.

use super::query::{element, next_token};
use crate::{Request, Response};

/// The first half of the page `whole`. A listing that is not paged stays as it is.
pub(super) fn of(request: &Request, whole: &Response) -> Option<Response> {
    let action = request.form_field("Action")?;
    if whole.status != 200 || !action.starts_with("Describe") {
        return None;
    }
    let cut = str::from_utf8(&whole.body)
        .ok()
        .and_then(|xml| cut(request, &action, xml));
    Some(Response {
        body: cut.map_or_else(|| whole.body.clone(), Into::into),
        ..whole.clone()
    })
}

fn cut(request: &Request, action: &str, xml: &str) -> Option<String> {
    let has = |name| request.form_field(name).is_some();
    // The item's tag, the field by which pages are ordered, and what a token has before that.
    let (tag, key, prefix) = match action {
        "DescribeInstances" if has("MaxResults") => ("item", "instanceId", ""),
        "DescribeSecurityGroups" if has("MaxResults") => ("item", "groupId", "group/"),
        "DescribeRouteTables" if has("MaxResults") => ("item", "routeTableId", ""),
        "DescribeLoadBalancers" => ("member", "LoadBalancerName", ""),
        "DescribeTargetGroups" => ("member", "TargetGroupName", ""),
        "DescribeListeners" => ("member", "ListenerArn", ""),
        _ => return None,
    };
    let items = items(xml, tag);
    let (kept, dropped) = items.split_at(items.len() / 2);
    let (from, to) = (dropped.first()?.0, dropped.last()?.1);
    let last = match kept.last() {
        Some(&(start, end)) => format!("{prefix}{}", field(&xml[start..end], key)?),
        // A token must not repeat.
        None if has("NextToken") || has("Marker") => return None,
        None => "!".to_owned(),
    };
    let (name, token) = match tag {
        "item" => ("nextToken", next_token(&last)),
        _ => ("NextMarker", last),
    };
    let (list_end, rest) = xml[to..].split_once('>')?;
    let without_token = |xml: &str| match field(xml, name) {
        Some(old) => xml.replace(&format!("<{name}>{old}</{name}>"), ""),
        None => xml.to_owned(),
    };
    let (head, rest) = (without_token(&xml[..from]), without_token(rest));
    Some(format!("{head}{list_end}>{}{rest}", element(name, token)))
}

/// Where each outermost `tag` begins and ends.
fn items(xml: &str, tag: &str) -> Vec<(usize, usize)> {
    let (open, close) = (format!("<{tag}>"), format!("</{tag}>"));
    let (mut found, mut starts) = (Vec::new(), Vec::new());
    for (at, _) in xml.match_indices('<') {
        if xml[at..].starts_with(&open) {
            starts.push(at);
        } else if xml[at..].starts_with(&close)
            && let Some(start) = starts.pop()
            && starts.is_empty()
        {
            found.push((start, at + close.len()));
        }
    }
    found
}

fn field<'a>(xml: &'a str, name: &str) -> Option<&'a str> {
    let (_, rest) = xml.split_once(&format!("<{name}>"))?;
    Some(rest.split_once('<')?.0)
}
