//! Each of upstream's flags is honoured, ignored with a log line, or refused by name.

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches};

use super::{
    Cli, go_flags,
    unsupported_flags::{ControllerManager, NodeManager, Program, UnsupportedFlags},
};

fn treatment<P: Program>(command: &str, args: &[&str]) -> &'static str {
    let line = ["kubemoor", command]
        .into_iter()
        .chain(args.iter().copied());
    let line: Vec<_> = line.map(OsString::from).collect();
    let grammar = go_flags::adapt(Cli::command());
    let words = go_flags::respell(&grammar, line.clone());
    let matches = grammar.try_get_matches_from(words).unwrap();
    let matches = matches.subcommand_matches(command).unwrap();
    let unsupported_flags = UnsupportedFlags::<P>::from_arg_matches(matches).unwrap();
    if let Some(refusal) = unsupported_flags.refused().next() {
        assert!(args[0].starts_with(&refusal.place), "{args:?}");
        return "refused";
    }
    crate::check_flags(line).unwrap();
    if unsupported_flags.given.is_empty() {
        "honoured"
    } else {
        "ignored"
    }
}

#[test]
fn every_flag_of_upstreams_has_its_treatment() {
    let rows = include_str!("upstream_flags.txt").lines();
    for row in rows.filter(|row| !row.starts_with('#')) {
        let words: Vec<_> = row.split_whitespace().collect();
        let (programs, expected, args) = (words[0], words[1], &words[2..]);
        if programs != "node" {
            assert_eq!(
                treatment::<ControllerManager>("controller", args),
                expected,
                "{row}"
            );
        }
        if matches!(programs, "all" | "node") {
            assert_eq!(treatment::<NodeManager>("node", args), expected, "{row}");
        }
    }
}
