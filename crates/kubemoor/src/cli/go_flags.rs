//! Makes clap read a command line as Go's `pflag` does.
//!
//! Commands declare their flags plainly. A `bool` field, with or without `default_value_t = true`,
//! becomes a Go boolean here.

use std::ffi::OsString;

use clap::{Arg, ArgAction, Command};

use super::values;

/// Gives `command` and its subcommands Go's rules: the last of a repeated flag wins, a boolean
/// takes a value only after `=`, and any other flag takes the next word, whatever it looks like.
pub(super) fn adapt(command: Command) -> Command {
    command
        .args_override_self(true)
        .mut_args(adapt_flag)
        .mut_subcommands(adapt)
}

fn adapt_flag(flag: Arg) -> Arg {
    if !matches!(flag.get_action(), ArgAction::SetTrue) {
        let takes_next_word = takes_next_word(&flag);
        let hides_default = flag.is_hide_default_value_set() || flag.get_default_values() == [""];
        return flag
            .allow_hyphen_values(takes_next_word)
            .hide_default_value(hides_default);
    }
    let flag = if flag.get_default_values().is_empty() {
        flag.default_value("false").hide_default_value(true)
    } else {
        flag
    };
    flag.action(ArgAction::Set)
        .num_args(0..=1)
        .require_equals(true)
        .default_missing_value("true")
        .value_name("BOOL")
        .value_parser(values::boolean)
}

fn takes_next_word(flag: &Arg) -> bool {
    !flag.is_positional() && flag.get_action().takes_values() && !flag.is_require_equals_set()
}

/// Turns `_` into `-` in the names of flags, and drops the empty words that templates leave behind.
pub(super) fn respell(root: &Command, args: Vec<OsString>) -> Vec<OsString> {
    let mut args = args.into_iter();
    let mut words: Vec<OsString> = args.next().into_iter().collect();
    let mut command = root;
    while let Some(word) = args.next() {
        let text = word.to_str().unwrap_or_default();
        if text == "--" {
            words.push(word);
            words.extend(args);
            break;
        }
        if let Some(flag) = text.strip_prefix("--") {
            let (name, value) = flag.split_at(flag.find('=').unwrap_or(flag.len()));
            let name = name.replace('_', "-");
            if name == "version" && !value.is_empty() {
                // Go's takes a boolean, `raw`, or a version to report while it runs as usual.
                let is_off = value.strip_prefix('=').map(values::boolean) == Some(Ok(false));
                let wanted = !is_off && !value.starts_with("=v");
                words.extend(wanted.then(|| "--version".into()));
                continue;
            }
            words.push(format!("--{name}{value}").into());
            let mut known = command.get_arguments().chain(root.get_arguments());
            if value.is_empty() && known.any(|f| f.get_long() == Some(&name) && takes_next_word(f))
            {
                words.extend(args.next());
            }
        } else if !word.is_empty() {
            command = command.find_subcommand(&word).unwrap_or(command);
            words.push(word);
        }
    }
    words
}

#[cfg(test)]
mod tests {
    use clap::{CommandFactory, FromArgMatches, Parser};

    use super::*;

    #[derive(Debug, PartialEq, Parser)]
    struct Sample {
        #[arg(long, short, default_value_t = 0)]
        v: u8,
        #[arg(long, default_value_t = true)]
        leader_elect: bool,
        #[arg(long)]
        once: bool,
        #[arg(long, default_value_t = 7, hide_default_value = true)]
        mask: u8,
        #[arg(long, value_delimiter = ',')]
        list: Vec<String>,
    }

    fn parse(line: &str) -> Option<Sample> {
        let grammar = adapt(Sample::command());
        let words = ["sample"].into_iter().chain(line.split(' '));
        let words = respell(&grammar, words.map(OsString::from).collect());
        Sample::from_arg_matches(&grammar.try_get_matches_from(words).ok()?).ok()
    }

    #[test]
    fn reads_what_go_reads() {
        for line in ["--v=2", "--v 2", "-v=2", "-v 2", "-v2", "--v=1  -v2 "] {
            assert_eq!(parse(line).unwrap().v, 2, "{line}");
        }
        assert!(parse("").unwrap().leader_elect);
        assert!(!parse("").unwrap().once);
        assert!(parse("--once=F --once").unwrap().once);
        assert!(!parse("--leader_elect=0").unwrap().leader_elect);
        assert_eq!(
            parse("--list -a,b_c --list --d_e --list=f_g").unwrap().list,
            ["-a", "b_c", "--d_e", "f_g"]
        );
    }

    #[test]
    fn a_hidden_default_stays_out_of_the_help() {
        let help = adapt(Sample::command()).render_long_help().to_string();
        assert!(help.contains("[default: 0]") && !help.contains("[default: 7]"));
    }

    #[test]
    fn refuses_what_go_refuses() {
        for line in [
            "--leader-elect false",
            "--leader-elect=yes",
            "-leader-elect",
            "--leader",
            "--logtostderr",
        ] {
            assert_eq!(parse(line), None, "{line}");
        }
    }
}
