//! Links lead somewhere, and some link leads to every page.

use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Component, Path, PathBuf},
};

use regex::Regex;

use super::{assert_none, captured, files, page::Page, read, root};

/// The file and the anchor that `link` names in the page `from`, unless it leaves the repository.
fn target<'a>(from: &Path, link: &'a str) -> Option<(PathBuf, Option<&'a str>)> {
    if link.contains(':') {
        return None;
    }
    let (file, anchor) = link
        .split_once('#')
        .map_or((link, None), |(file, anchor)| (file, Some(anchor)));
    if file.is_empty() {
        return Some((from.into(), anchor));
    }
    let mut path = PathBuf::new();
    for part in from.with_file_name(file).components() {
        if part != Component::ParentDir || !path.pop() {
            path.push(part);
        }
    }
    Some((path, anchor))
}

/// Says which of `links`, each with the file that has it, lead nowhere.
fn broken(links: Vec<(PathBuf, String)>, base: impl Fn(&Path) -> &Path) -> Vec<String> {
    let pages = Page::all();
    let anchors = BTreeMap::from_iter(pages.iter().map(|page| (&page.path, page.anchors())));
    let is_broken = |(from, link): &&(PathBuf, String)| match target(base(from), link) {
        None => false,
        Some((file, None)) => file.starts_with("..") || !root().join(file).exists(),
        Some((file, Some(anchor))) => !anchors.get(&file).is_some_and(|it| it.contains(anchor)),
    };
    let describe = |(from, link): &(PathBuf, String)| format!("{}: {link}", from.display());
    links.iter().filter(is_broken).map(describe).collect()
}

fn linked_from(page: &Page) -> impl Iterator<Item = PathBuf> {
    let links = page.links.iter();
    links.filter_map(|link| Some(target(&page.path, link)?.0))
}

#[test]
fn every_link_and_anchor_resolves() {
    let mut links = Vec::new();
    for page in Page::all() {
        links.extend(page.links.into_iter().map(|it| (page.path.clone(), it)));
    }
    assert!(!links.is_empty());
    assert_none(broken(links, |from| from));
}

#[test]
fn a_missing_page_or_anchor_is_found() {
    let from = PathBuf::from("docs/reference/flags.md");
    let links = ["../../README.md", "../README.md#nowhere", "nowhere.md"];
    let links = links.map(|link| (from.clone(), link.to_owned()));
    assert_eq!(broken(links.into(), |from| from).len(), 2);
}

#[test]
fn the_pages_that_code_and_chart_name_exist() {
    let mention = Regex::new(r"\b(docs/[\w/-]+\.(?:md|svg)(?:#[\w-]+)?)").unwrap();
    let kinds = ["rs", "py", "yaml", "json", "tpl", "txt", "service", "conf"];
    let mut links = Vec::new();
    for path in files("", &kinds) {
        let found = captured(&mention, &read(&path)).into_iter();
        links.extend(found.map(|link| (path.clone(), link)));
    }
    assert!(!links.is_empty());
    assert_none(broken(links, |_| Path::new("README.md")));
}

#[test]
fn the_readme_leads_to_the_index_and_the_index_to_every_page() {
    let index = Page::read("docs/README.md");
    let readme = Page::read("README.md");
    assert!(linked_from(&readme).any(|path| path == index.path));
    let mut listed = BTreeSet::from_iter(linked_from(&index).chain(linked_from(&readme)));
    listed.insert(readme.path.clone());
    let unlisted = (files("", &["md"]).into_iter()).filter(|path| !listed.contains(path));
    assert_none(unlisted.map(|path| format!("the index lacks {}", path.display())));
}
