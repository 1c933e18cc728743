//! The attribute that shows a test as ignored when a program that it needs is absent.
//!
//! Rust's harness cannot skip a test once it runs, so the choice is made when the test is compiled.

use std::env;

use proc_macro::{TokenStream, TokenTree};

/// Makes cargo compile the test again when either variable changes.
const TRACK_VARIABLES: &str = r#"const _: [Option<&str>; 2] =
    [option_env!("KUBEMOOR_PEERS"), option_env!("KUBEMOOR_MISSING")];"#;

/// Ignores a test, with the reason, unless every program that it names is there:
/// `#[needs("helm", "kubeadm")]`.
///
/// `"upstream"` stands for upstream's controllers, which are there if `KUBEMOOR_PEERS` is set.
/// `cargo xtask test` looks for the other programs, and lists the absent ones in
/// `KUBEMOOR_MISSING`. Without that variable nobody has looked, and all count as absent.
#[proc_macro_attribute]
pub fn needs(programs: TokenStream, test: TokenStream) -> TokenStream {
    let reason = programs.into_iter().find_map(|token| match token {
        TokenTree::Punct(_) => None,
        name => reason_to_ignore(name.to_string().trim_matches('"')),
    });
    let ignore = reason.map(|reason| format!("#[ignore = {reason:?}]"));
    let prefix = format!("{TRACK_VARIABLES} {}", ignore.unwrap_or_default());
    prefix.parse().into_iter().chain([test]).collect()
}

fn reason_to_ignore(program: &str) -> Option<String> {
    if program == "upstream" {
        return env::var_os("KUBEMOOR_PEERS")
            .is_none_or(|folder| folder.is_empty())
            .then(|| "needs upstream's controllers: name their folder in KUBEMOOR_PEERS".into());
    }
    match env::var("KUBEMOOR_MISSING") {
        Ok(missing) => (missing.split(',').any(|name| name == program))
            .then(|| format!("needs {program}, which is not installed")),
        Err(_) => Some(format!("needs {program}: cargo xtask test")),
    }
}
