//! The text of a Service's conditions. Pure.

const LONGEST: usize = 1024;

/// `cause` as the owner of a Service in `namespace` may read it: short, and without the names of
/// other namespaces' Services. Planners name those as `service/NS/NAME` or `Service NS/NAME`.
pub(super) fn for_condition(cause: &str, namespace: &str) -> String {
    let (mut words, mut previous) = (Vec::new(), "");
    for word in cause.split(' ') {
        let bare = word.trim_end_matches([',', '.', ':', ';']);
        let (name, stand_in) = match bare.strip_prefix("service/") {
            Some(name) => (name, "a Service of another namespace"),
            None if previous == "Service" => (bare, "of another namespace"),
            None => ("", ""),
        };
        words.push(match name.split_once('/') {
            Some((theirs, _)) if theirs != namespace => word.replace(bare, stand_in),
            _ => word.into(),
        });
        previous = word;
    }
    let mut text = words.join(" ");
    text.truncate(text.floor_char_boundary(LONGEST));
    text
}

/// Whether two messages differ in more than their request IDs, times and counts.
pub(super) fn differ(one: &str, other: &str) -> bool {
    !gist(one).eq(gist(other))
}

/// The words of `message` that have no digit, and its HTTP statuses.
fn gist(message: &str) -> impl Iterator<Item = &str> {
    let is_status = |word: &str| matches!(word.parse::<u16>(), Ok(400..600));
    let words = message.split(|c: char| !c.is_alphanumeric() && !"-_".contains(c));
    words.filter(move |word| is_status(word) || !word.contains(|c: char| c.is_ascii_digit()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_condition_names_only_services_of_its_own_namespace() {
        for (cause, expected) in [
            (
                "port 80 is taken by service/bank/vault, not service/shop/web",
                "port 80 is taken by a Service of another namespace, not service/shop/web",
            ),
            (
                "the Service bank/vault holds the DNS label",
                "the Service of another namespace holds the DNS label",
            ),
            (
                "service.beta.kubernetes.io/a: this Service would open 10.0.0.0/8",
                "service.beta.kubernetes.io/a: this Service would open 10.0.0.0/8",
            ),
        ] {
            assert_eq!(for_condition(cause, "shop"), expected);
        }
        assert_eq!(for_condition(&"€".repeat(LONGEST), "shop").len(), 1023);
    }
}
