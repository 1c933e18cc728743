//! The clouds' pages are laid out alike, and users' pages are for users.

use regex::Regex;

use super::{assert_none, page::Page};

#[test]
fn each_cloud_has_the_same_headings() {
    for kind in [
        "CLOUD",
        "reference/CLOUD-config",
        "reference/CLOUD-load-balancers",
    ] {
        let [azure, aws, gce] = ["azure", "aws", "gce"]
            .map(|cloud| Page::read(format!("docs/{}.md", kind.replace("CLOUD", cloud))));
        assert!(!azure.sections().is_empty());
        for other in [aws, gce] {
            let path = other.path.display();
            assert_eq!(other.sections(), azure.sections(), "{path} and Azure's");
        }
    }
}

#[test]
fn users_pages_have_no_contributors_commands() {
    let for_contributors = Regex::new(
        r"cargo (xtask|test|run|clippy)|\.ci/run|\be2e[/:]|KUBEMOOR_(PEERS|RECORD|SCENARIO|MISSING)",
    )
    .unwrap();
    let mut faults = Vec::new();
    for page in Page::all() {
        let path = &page.path;
        if !path.starts_with("docs")
            || path.starts_with("docs/development")
            || path.ends_with("performance.md")
        {
            continue;
        }
        let found = for_contributors.find_iter(&page.text);
        faults.extend(found.map(|it| format!("{}: {}", path.display(), it.as_str())));
    }
    assert_none(faults);
}
