//! Finding upstream's program and its arguments in a container's command, behind any wrapper.

use k8s_openapi::api::core::v1::Container;
use serde::Deserialize;

const CONTROLLER: &str = "cloud-controller-manager";
const NODE_MANAGER: &str = "cloud-node-manager";
const LOG_RUNNER: &str = "go-runner";
const SHELLS: [&str; 2] = ["sh", "bash"];
/// Where kubemoor's image has upstream's programs.
const FOLDERS: [&str; 5] = ["", "/bin", "/ko-app", "/usr/bin", "/usr/local/bin"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Controller,
    NodeManager,
}

/// How a container starts a controller or a node manager.
#[derive(Debug)]
pub(crate) struct Launch {
    pub(crate) role: Role,
    /// The program, and then its arguments.
    pub(crate) words: Vec<String>,
    /// The image's entry point runs, so the program is only a guess.
    pub(crate) is_implied: bool,
    pub(crate) uses_shell: bool,
    /// The programs that it takes from its image, and that kubemoor's doesn't have at that path.
    pub(crate) lacking: Vec<String>,
}

/// The argument with which Kubermatic's prober is told what to start.
#[derive(Deserialize)]
struct Probed {
    command: String,
    #[serde(default)]
    args: Vec<String>,
}

impl Launch {
    /// `lookup` gives the values of the container's variables.
    pub(crate) fn of(
        container: &Container,
        lookup: &impl Fn(&str) -> Option<String>,
    ) -> Option<Self> {
        let lists = container.command.iter().chain(&container.args);
        let mut words: Vec<_> = lists.flatten().map(|it| expand(it, lookup)).collect();
        let first = (words.first().cloned()).filter(|_| container.command.is_some());
        let uses_shell = (first.as_deref()).is_some_and(|it| SHELLS.contains(&file_name(it)));
        let probed = (words.iter()).find_map(|it| serde_json::from_str::<Probed>(it).ok());
        if uses_shell {
            words = words.iter().find_map(|script| in_script(script, lookup))?;
        } else if let Some(Probed { command, args }) = probed {
            words = [command].into_iter().chain(args).collect();
        }
        let (role, is_implied) = match find_program(&words) {
            Some((start, role)) => {
                words.drain(..start);
                (role, false)
            }
            None if first.is_some() => return None,
            None => {
                let names_node = |it: &String| it.replace('_', "-").starts_with("--node-name");
                let (role, name) = match words.iter().any(names_node) {
                    true => (Role::NodeManager, NODE_MANAGER),
                    false => (Role::Controller, CONTROLLER),
                };
                words.insert(0, name.into());
                (role, true)
            }
        };
        let mounts = container.volume_mounts.iter().flatten();
        let is_mounted = |path: &str| {
            (mounts.clone()).any(|it| super::files::below(&it.mount_path, path).is_some())
        };
        let programs = first.into_iter().chain(words.first().cloned());
        let mut lacking: Vec<_> = programs
            .filter(|it| !is_in_our_image(it) && !is_mounted(it))
            .collect();
        lacking.dedup();
        Some(Self {
            role,
            words,
            is_implied,
            uses_shell,
            lacking,
        })
    }
}

fn file_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

fn role_of(word: &str, next: Option<&str>) -> Option<Role> {
    let name = file_name(word);
    let plain = ["aws-", "azure-", "gcp-"].map(|cloud| name.strip_prefix(cloud));
    match (plain.into_iter().flatten().next().unwrap_or(name), next) {
        _ if word.starts_with('-') => None,
        (CONTROLLER, _) | ("kubemoor", Some("controller")) => Some(Role::Controller),
        (NODE_MANAGER, _) => Some(Role::NodeManager),
        _ => None,
    }
}

/// The first word that names a program, and is not the value of the flag before it.
fn find_program(words: &[String]) -> Option<(usize, Role)> {
    let mut is_value = false;
    words.iter().enumerate().find_map(|(index, word)| {
        let role = role_of(word, words.get(index + 1).map(String::as_str));
        let role = role.filter(|_| !is_value);
        let is_wrappers = ["--", "--also-stdout", "--redirect-stderr"].contains(&word.as_str());
        is_value = word.starts_with("--") && !word.contains('=') && !is_wrappers;
        Some((index, role?))
    })
}

fn is_in_our_image(path: &str) -> bool {
    let (folder, name) = path.rsplit_once('/').unwrap_or(("/usr/local/bin", path));
    match name {
        "kubemoor" => folder == "/usr/local/bin",
        _ if SHELLS.contains(&name) => name == path || ["/bin", "/usr/bin"].contains(&folder),
        _ => FOLDERS.contains(&folder) && (name == LOG_RUNNER || role_of(name, None).is_some()),
    }
}

/// The command in a shell script that starts the program, up to any operator or redirection.
fn in_script(script: &str, lookup: &impl Fn(&str) -> Option<String>) -> Option<Vec<String>> {
    let is_operator = |word: &str| {
        let word = word.trim_start_matches(|c: char| c.is_ascii_digit());
        word.starts_with(['>', '<', '|', '&', ';'])
    };
    script.replace("\\\n", " ").lines().find_map(|line| {
        let words = shlex::split(line)?;
        let start = (0..words.len()).find(|index| {
            let before = index.checked_sub(1).map(|it| words[it].as_str());
            let starts_command = before.is_none_or(|it| {
                ["exec", "then", "&&"].contains(&it) || it.ends_with(';') || it.contains('=')
            });
            starts_command && find_program(&words[*index..]).is_some_and(|(at, _)| at == 0)
        })?;
        let mut command = Vec::new();
        for word in words[start..].iter().take_while(|it| !is_operator(it)) {
            command.push(expand_as_shell(word.trim_end_matches(';'), lookup));
            if word.ends_with(';') {
                break;
            }
        }
        Some(command)
    })
}

/// Replaces `$(NAME)` as the kubelet does: `$$` is one `$`, and an unknown name stays.
pub(super) fn expand(text: &str, lookup: &impl Fn(&str) -> Option<String>) -> String {
    substitute(text, |rest| match rest.strip_prefix('$') {
        Some(after) => Some(("$".into(), after)),
        None => {
            let (name, after) = rest.strip_prefix('(')?.split_once(')')?;
            Some((lookup(name)?, after))
        }
    })
}

fn expand_as_shell(text: &str, lookup: &impl Fn(&str) -> Option<String>) -> String {
    substitute(text, |rest| {
        let (name, after) = match rest.strip_prefix('{') {
            Some(braced) => braced.split_once('}')?,
            None => {
                let end = rest.find(|c: char| !c.is_ascii_alphanumeric() && c != '_');
                rest.split_at(end.unwrap_or(rest.len()))
            }
        };
        Some((lookup(name)?, after))
    })
}

/// `reference` reads what follows a `$`, and gives its value and the text after it.
fn substitute(mut text: &str, reference: impl Fn(&str) -> Option<(String, &str)>) -> String {
    let mut done = String::new();
    while let Some((before, rest)) = text.split_once('$') {
        // Variables that repeat each other could otherwise double without end.
        let found = reference(rest).filter(|_| done.len() < kubemoor_input::file::SMALL as usize);
        let (value, after) = found.unwrap_or(("$".into(), rest));
        done.extend([before, &value]);
        text = after;
    }
    done + text
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;

    fn launch(mut container: Value) -> Option<Launch> {
        container["name"] = json!("a");
        let lookup = |name: &str| (name == "NAME").then(|| "shop".to_owned());
        Launch::of(&from_value(container).unwrap(), &lookup)
    }

    #[test]
    fn the_program_is_found_behind_each_wrapper() {
        let script = "#!/bin/bash\n# cloud-controller-manager\nif [[ -f a ]]; then source a; fi\n\
                      echo cloud-controller-manager\n\
                      exec /bin/cloud-controller-manager \\\n \"--cluster-name=${NAME}\" 1>>log 2>&1\n";
        let probed =
            r#"{"command":"/bin/cloud-controller-manager","args":["--cluster-name=shop"]}"#;
        let program = "/bin/cloud-controller-manager";
        for container in [
            json!({"command": [program, "--cluster-name=$(NAME)"]}),
            json!({"command": ["/go-runner", "--also-stdout", program], "args": ["--cluster-name=shop"]}),
            json!({"args": ["--log-file=/var/log/cloud-controller-manager", program, "--cluster-name=shop"]}),
            json!({"command": ["/bin/bash", "-c", script]}),
            json!({"command": ["/prober/run"], "args": ["-command", probed],
                   "volumeMounts": [{"name": "a", "mountPath": "/prober"}]}),
        ] {
            let found = launch(container).unwrap();
            assert_eq!(found.words, [program, "--cluster-name=shop"]);
            assert!(found.lacking.is_empty() && !found.is_implied, "{found:?}");
        }
    }

    #[test]
    fn a_flags_value_is_no_program() {
        let args = ["--leader-elect-resource-name", "cloud-controller-manager"];
        let found = launch(json!({"args": args})).unwrap();
        assert!(found.is_implied && found.words[1..] == args);
        assert!(launch(json!({"command": ["kube-controller-manager"], "args": args})).is_none());
    }

    #[test]
    fn a_path_that_our_image_lacks_is_named() {
        let found = launch(json!({"command": ["/opt/cloud-controller-manager"]})).unwrap();
        assert_eq!(found.lacking, ["/opt/cloud-controller-manager"]);
    }

    #[test]
    fn references_are_expanded_as_the_kubelet_does() {
        let lookup = |name: &str| (name == "A").then(|| "$(A)!".to_owned());
        assert_eq!(
            expand("$(A) $$(A) $(B) $A $(", &lookup),
            "$(A)! $(A) $(B) $A $("
        );
    }
}
