//! A command line as a list that can be filtered, merged and parsed again.

use std::ffi::OsString;

use clap::{
    ArgMatches, Args, Command, CommandFactory, FromArgMatches,
    error::{ContextKind, ErrorKind},
    parser::ValueSource,
};

use super::{Cli, controller::ControllerFlags, go_flags, program, values};

/// The flags that a command line gives, by their long names. Defaults are not among them.
#[derive(Clone, Debug, Default)]
pub(crate) struct FlagList(Vec<(String, String)>);

impl FlagList {
    /// Reads a program's name and its arguments as the program would. The error quotes no value.
    pub(crate) fn read(words: &[String]) -> Result<(Self, ArgMatches), String> {
        let words = program::expand(words.iter().map(OsString::from).collect());
        let root = go_flags::adapt(Cli::command());
        let words = go_flags::respell(&root, words);
        let matches = root.clone().try_get_matches_from(words);
        let (name, matches) = (matches.map_err(|error| without_values(&error))?)
            .remove_subcommand()
            .ok_or("it names no command")?;
        let grammar = root.find_subcommand(name).unwrap_or(&root);
        Ok((Self::of(grammar, &matches), matches))
    }

    fn of(grammar: &Command, matches: &ArgMatches) -> Self {
        let mut flags = Vec::new();
        for flag in grammar.get_arguments() {
            let id = flag.get_id().as_str();
            let (Some(name), Ok(Some(raw))) = (flag.get_long(), matches.try_get_raw(id)) else {
                continue;
            };
            if matches.value_source(id) != Some(ValueSource::CommandLine) {
                continue;
            }
            let mut values: Vec<_> = raw.map(|it| it.to_string_lossy().into_owned()).collect();
            if flag.get_value_delimiter().is_some() {
                values = vec![values.join(",")];
            }
            flags.extend(values.into_iter().map(|value| (name.to_owned(), value)));
        }
        Self(flags)
    }

    pub(crate) fn parse<T: Args>(&self) -> Result<T, String> {
        let grammar = go_flags::adapt(grammar_of::<T>().no_binary_name(true));
        let matches = grammar.try_get_matches_from(self.words());
        (matches.and_then(|it| T::from_arg_matches(&it))).map_err(|error| without_values(&error))
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.0.iter().map(|(name, value)| (&**name, &**value))
    }

    /// Each flag as `--NAME=VALUE`.
    pub(crate) fn words(&self) -> impl Iterator<Item = String> {
        self.iter().map(|(name, value)| format!("--{name}={value}"))
    }

    /// The last value of the flag `name`, unless that is empty.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        let last = self.0.iter().rfind(|(known, _)| known == name);
        last.map(|(_, value)| &**value).filter(|it| !it.is_empty())
    }

    /// The value of a boolean flag, if it is given.
    pub(crate) fn is_on(&self, name: &str) -> Option<bool> {
        values::boolean(self.get(name)?).ok()
    }

    pub(crate) fn filtered(&self, keeps: impl Fn(&str) -> bool) -> Self {
        let kept = self.0.iter().filter(|(name, _)| keeps(name));
        Self(kept.cloned().collect())
    }

    /// These flags, with each that `other` has in place of its namesakes.
    pub(crate) fn overridden_by(&self, other: &Self) -> Self {
        let mut merged = self.filtered(|name| other.iter().all(|(given, _)| given != name));
        merged.0.extend(other.0.iter().cloned());
        merged
    }

    pub(crate) fn set(&mut self, name: &str, value: &str) {
        *self = self.overridden_by(&Self(vec![(name.into(), value.into())]));
    }
}

fn grammar_of<T: Args>() -> Command {
    T::augment_args(Command::new("kubemoor"))
}

/// Clap's own text quotes the value, which in a pod's command line may be a secret.
fn without_values(error: &clap::Error) -> String {
    let word = error.get(ContextKind::InvalidArg).map(ToString::to_string);
    let flag = word.as_deref().filter(|word| word.starts_with('-'));
    let flag = flag.and_then(|word| word.split(['=', ' ', '[']).next());
    match (flag, error.kind()) {
        (Some(flag), ErrorKind::UnknownArgument) => format!("kubemoor has no flag {flag}"),
        (Some(flag), _) => format!("kubemoor does not take the value of {flag}"),
        (None, _) => "it has an argument that is none of the controller's flags".into(),
    }
}

/// The controller's flags that the user typed.
///
/// It declares no flag. Clap removes each value that a group reads, so it must be read first.
pub(crate) struct Typed(pub(crate) FlagList);

impl FromArgMatches for Typed {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let grammar = grammar_of::<ControllerFlags>();
        Ok(Self(FlagList::of(&grammar, matches)))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

impl Args for Typed {
    fn augment_args(command: Command) -> Command {
        command
    }

    fn augment_args_for_update(command: Command) -> Command {
        command
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(line: &str) -> Result<FlagList, String> {
        let words: Vec<_> = line.split(' ').map(String::from).collect();
        FlagList::read(&words).map(|(flags, _)| flags)
    }

    #[test]
    fn every_spelling_becomes_one() {
        let line = "aws-cloud-controller-manager -v 2 --cluster_name a --cluster-name b \
                    --controllers * --controllers=-route --allocate-node-cidrs";
        let flags = read(line).unwrap();
        let mut words: Vec<_> = flags.words().collect();
        words.sort();
        let wanted = "--allocate-node-cidrs=true --cluster-name=b --controllers=*,-route";
        assert_eq!(words.join(" "), wanted);
        assert!(flags.parse::<ControllerFlags>().is_ok());
    }

    #[test]
    fn an_error_names_the_flag_and_never_its_value() {
        for (arguments, named) in [
            ("--vault-token=hunter2", "--vault-token"),
            ("--vault-token hunter2", "--vault-token"),
            ("--secure-port=hunter2", "--secure-port"),
            ("--leader-elect=hunter2", "--leader-elect"),
            ("hunter2", "an argument"),
        ] {
            let error = read(&format!("cloud-controller-manager {arguments}")).unwrap_err();
            assert!(
                error.contains(named) && !error.contains("hunter2"),
                "{error}"
            );
        }
    }
}
