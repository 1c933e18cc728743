//! Links lead somewhere, and some link leads to every page.

use std::{
    collections::BTreeMap,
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
fn every_page_is_linked_from_the_nearest_readme() {
    let index_of = |page: &Path| {
        let mut readmes = (page.ancestors().skip(1)).map(|folder| folder.join("README.md"));
        readmes.find(|readme| readme != page && root().join(readme).exists())
    };
    let unlisted = files("", &["md"]).into_iter().filter_map(|page| {
        let index = Page::read(index_of(&page)?);
        let is_listed = linked_from(&index).any(|path| path == page);
        (!is_listed).then(|| format!("{} lacks {}", index.path.display(), page.display()))
    });
    assert_none(unlisted);
}
