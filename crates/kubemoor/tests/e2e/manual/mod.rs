//! The manual, held against the code. Pages are read as the tests run, so an edit needs no build.
//!
//! Each cloud's crate checks the table of its own Service annotations, where its catalog is.

mod events;
mod flags;
mod help;
mod keys;
mod links;
mod page;
mod shape;

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
};

use regex::Regex;

/// The repository.
fn root() -> &'static Path {
    let package = Path::new(env!("CARGO_MANIFEST_DIR"));
    package.ancestors().nth(2).unwrap()
}

fn read(path: impl AsRef<Path>) -> String {
    let path = root().join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The files below `folder` that have one of `extensions`, relative to the repository. Hidden
/// folders and what a build makes are left out.
fn files(folder: impl AsRef<Path>, extensions: &[&str]) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for entry in fs::read_dir(root().join(&folder)).unwrap() {
        let entry = entry.unwrap();
        let name = entry.file_name().display().to_string();
        let path = folder.as_ref().join(&name);
        if !entry.file_type().unwrap().is_dir() {
            let extension = name.rsplit('.').next().unwrap();
            found.extend(extensions.contains(&extension).then_some(path));
        } else if !name.starts_with('.') && !["target", "dist"].contains(&&*name) {
            found.extend(files(path, extensions));
        }
    }
    found.sort();
    found
}

/// The Rust code that ships, without its tests and comments, as a text for each file.
fn product() -> Vec<(PathBuf, String)> {
    let ships = |path: &PathBuf| {
        let is_test = |part: &str| part.trim_end_matches(".rs").ends_with("tests");
        !path.iter().any(|part| is_test(&part.to_string_lossy()))
    };
    let code = |path: PathBuf| {
        let text = read(&path);
        let lines = text.lines().take_while(|line| *line != "mod tests {");
        let lines = lines.filter(|line| !line.trim_start().starts_with("//"));
        (path, Vec::from_iter(lines).join("\n"))
    };
    let paths = files("crates", &["rs"]).into_iter();
    paths.filter(ships).map(code).collect()
}

/// What the first group of `pattern` captures anywhere in `text`.
fn captured(pattern: &Regex, text: &str) -> BTreeSet<String> {
    let found = pattern.captures_iter(text);
    found.map(|groups| groups[1].to_owned()).collect()
}

/// Fails with all of `faults` at once, so that one run shows all there is to mend.
#[track_caller]
fn assert_none(faults: impl IntoIterator<Item = String>) {
    let faults = Vec::from_iter(faults);
    assert!(faults.is_empty(), "\n{}\n", faults.join("\n"));
}
