//! Short wildcard patterns that match the functions that ran, and few others. Pure.
//!
//! A symbol has hashes, offsets and numbers that change with the compiler, the processor and every
//! edit. A pattern keeps only some of its names, and so outlasts those.

use std::collections::{BTreeSet, HashMap};

/// How many bytes of idle functions one pattern may match. More gives a shorter list.
const SLACK: u64 = 64;
/// What a function costs if it stays where it is, since the kernel maps so much around it.
const WINDOW: u64 = 64 << 10;

pub(super) struct Function<'a> {
    /// In Rust's v0 mangling, unless the function is written in C.
    pub(super) symbol: &'a str,
    pub(super) size: u64,
    pub(super) is_run: bool,
}

/// The tags that a symbol begins with, and then its names, each behind its length.
fn words(symbol: &str) -> Vec<&str> {
    let mut rest = symbol.trim_start_matches(|it| it == '_' || "RINvtCXMY".contains(it));
    let mut words = vec![&symbol[..symbol.len() - rest.len()]];
    while let Some(first) = rest.chars().next() {
        let after_digits = rest.trim_start_matches(|it: char| it.is_ascii_digit());
        let digits = rest.len() - after_digits.len();
        // An underscore parts a length from a name that begins with another. Else it ends a constant.
        let (is_parted, ends) = (
            after_digits.starts_with("__"),
            after_digits.starts_with('_'),
        );
        let length = match (first, rest[..digits].parse::<usize>()) {
            // A disambiguator or a back reference, which ends with an underscore.
            ('s' | 'B', _) => rest.find('_').map_or(1, |end| end + 1),
            ('1'..='9', Ok(name)) if is_parted || !ends => {
                let length = digits + usize::from(is_parted) + name;
                words.extend(rest.get(..length));
                length
            }
            _ => 1,
        };
        rest = rest.get(length..).unwrap_or_default();
    }
    words
}

pub(super) fn covering(functions: Vec<Function>) -> BTreeSet<String> {
    let (rust, c): (Vec<_>, Vec<_>) =
        (functions.into_iter()).partition(|it| it.symbol.starts_with("_R"));
    let mut patterns = covering_rust(&rust);
    for Function { symbol, .. } in c.into_iter().filter(|it| it.is_run) {
        // AWS-LC's public symbols hold its version.
        let versioned = symbol.strip_prefix("aws_lc_");
        patterns.insert(match versioned.and_then(|it| it.splitn(4, '_').last()) {
            Some(name) => format!("aws_lc_*_{name}"),
            None => symbol.to_owned(),
        });
    }
    patterns
}

fn covering_rust(functions: &[Function]) -> BTreeSet<String> {
    let words = Vec::from_iter(functions.iter().map(|it| words(it.symbol)));
    let mut by_word = HashMap::<_, Vec<_>>::new();
    for (index, words) in words.iter().enumerate() {
        for word in BTreeSet::from_iter(&words[1..]) {
            by_word.entry(*word).or_default().push(index);
        }
    }
    let idle_bytes = |matched: &[usize]| -> u64 {
        let idle = matched
            .iter()
            .map(|it| &functions[*it])
            .filter(|it| !it.is_run);
        idle.map(|it| it.size).sum()
    };
    let (mut patterns, mut covered) = (BTreeSet::new(), BTreeSet::new());
    for (index, own) in words.iter().enumerate() {
        if !functions[index].is_run || covered.contains(&index) {
            continue;
        }
        // The rarest names say the most, so they are tried first.
        let mut places = Vec::from_iter(1..own.len());
        places.sort_by_key(|place| by_word[own[*place]].len());
        let Some(&rarest) = places.first() else {
            continue;
        };
        let mut kept = BTreeSet::from([rarest]);
        let mut matched = by_word[own[rarest]].clone();
        matched.retain(|other| functions[*other].symbol.starts_with(own[0]));
        for place in places {
            let idle = idle_bytes(&matched);
            if idle <= SLACK {
                break;
            }
            let more = &kept | &BTreeSet::from([place]);
            let mut fewer = matched.clone();
            fewer.retain(|other| {
                let mut theirs = words[*other].iter();
                more.iter().all(|place| theirs.any(|it| *it == own[*place]))
            });
            if idle_bytes(&fewer) < idle {
                (kept, matched) = (more, fewer);
            }
        }
        if idle_bytes(&matched) > WINDOW {
            continue;
        }
        covered.extend(matched);
        let kept = [0].into_iter().chain(kept);
        patterns.insert(kept.map(|place| format!("{}*", own[place])).collect());
    }
    patterns
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_tells_copies_of_a_generic_function_apart_without_their_hashes() {
        let function = |symbol, is_run| Function {
            symbol,
            size: 2 * SLACK,
            is_run,
        };
        let functions = vec![
            function("_RINvCs7x2_4core4sortNtCs9Ab_5agent4NodeEB1c_", true),
            function("_RINvCs7x2_4core4sortNtCs3Zz_5cloud4NodeEB1c_", false),
            function("_RINvCs7x2_4core4dropNtCs9Ab_5agent4NodeEB1c_", false),
            function("_RNvCs9Ab_5agent5watch", true),
            function("_RNvMAhj4_NtC5agent4read", true),
            function("aws_lc_0_48_0_BN_new", true),
            function("aws_lc_0_48_0_BN_gcd", false),
        ];
        let expected = [
            "_RINvC*4sort*5agent*",
            "_RNvC*5watch*",
            "_RNvM*4read*",
            "aws_lc_*_BN_new",
        ];
        assert_eq!(Vec::from_iter(covering(functions)), expected);
    }
}
