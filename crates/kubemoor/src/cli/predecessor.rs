//! Which of upstream's programs a command line was written for.
//!
//! They share their flags but differ in what some of them do, and we follow each.

use clap::{Arg, ArgMatches, Args, Command, FromArgMatches};
use kubemoor_model::Cloud;

/// The cloud that `--cloud-provider` or the program's name gives.
///
/// It declares no flag. Clap removes each value that a group reads, so it must be read first.
pub(super) struct Predecessor(pub(super) Option<Cloud>);

/// Azure's programs check callers of the secure port with `--kubeconfig`. Returns `grammar` with
/// that as the default, if it applies to `matches`.
pub(super) fn with_azures_defaults(grammar: Command, matches: &ArgMatches) -> Option<Command> {
    let (name, flags) = matches.subcommand()?;
    let kubeconfig = raw_value(flags, "kubeconfig")?.to_owned();
    if cloud(flags) != Some(Cloud::Azure) {
        return None;
    }
    let set_default = |flag: Arg| match flag.get_id().as_str() {
        "authentication_kubeconfig" | "authorization_kubeconfig" => flag.default_value(&kubeconfig),
        _ => flag,
    };
    Some(grammar.mut_subcommand(name, |command| command.mut_args(set_default)))
}

fn cloud(matches: &ArgMatches) -> Option<Cloud> {
    let is_implied = is_on(matches, "default_to_azure") && raw_value(matches, "cloud").is_none();
    let named = raw_value(matches, "cloud_provider").and_then(|name| name.parse().ok());
    named.or(is_implied.then_some(Cloud::Azure))
}

/// The last value of the argument `id`, if the command has one.
pub(super) fn raw_value<'a>(matches: &'a ArgMatches, id: &str) -> Option<&'a str> {
    matches.try_get_raw(id).ok()??.next_back()?.to_str()
}

pub(super) fn is_on(matches: &ArgMatches, id: &str) -> bool {
    raw_value(matches, id).map(super::values::boolean) == Some(Ok(true))
}

impl FromArgMatches for Predecessor {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(cloud(matches)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        *self = Self::from_arg_matches(matches)?;
        Ok(())
    }
}

impl Args for Predecessor {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}
