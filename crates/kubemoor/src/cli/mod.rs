//! From the process's arguments to a command.

pub(crate) mod controller;
pub(crate) mod election;
pub(crate) mod flag_list;
mod go_flags;
pub(crate) mod metadata;
pub(crate) mod migration;
pub(crate) mod network;
mod node_life;
mod predecessor;
mod program;
pub(crate) mod selection;
mod tagging;
pub(crate) mod unsupported_flags;
#[cfg(test)]
mod upstream_tests;
pub(crate) mod values;

use std::ffi::OsString;

use clap::{CommandFactory, FromArgMatches, Parser};

use crate::{commands::Command, logging::Logging};

/// Ties Kubernetes nodes to the cloud they run on.
#[derive(Parser)]
#[command(name = "kubemoor", version, propagate_version = true)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) logging: Logging,
}

pub(crate) fn parse(args: Vec<OsString>) -> Result<Cli, clap::Error> {
    let args = program::expand(args);
    let grammar = go_flags::adapt(narrowed(Cli::command(), args.get(1)));
    let args = go_flags::respell(&grammar, args);
    let mut matches = grammar.clone().try_get_matches_from(&args)?;
    if let Some(grammar) = predecessor::with_azures_defaults(grammar, &matches) {
        matches = grammar.try_get_matches_from(args)?;
    }
    Cli::from_arg_matches_mut(&mut matches)
}

/// Empties the commands other than that of the first word, so that the agent's memory and the
/// credential provider's start don't pay for copies of their flags.
fn narrowed(root: clap::Command, word: Option<&OsString>) -> clap::Command {
    let Some(word) = word.filter(|word| root.find_subcommand(word).is_some()) else {
        return root;
    };
    root.mut_subcommands(|command| match word == command.get_name() {
        true => command,
        false => clap::Command::new(command.get_name().to_owned()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_grammar_is_consistent() {
        go_flags::adapt(Cli::command()).debug_assert();
    }
}
