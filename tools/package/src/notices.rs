//! The two lists of what is in the program: an SBOM for tools, and the licences for people.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{Architecture, Component, VERSION};

const RULE: &str =
    "--------------------------------------------------------------------------------";

/// A CycloneDX document. It has no time and no serial number, so that a rebuild gives the same bytes.
pub(crate) fn sbom(components: &[Component], architecture: Architecture) -> String {
    let program = format!("pkg:generic/kubemoor@{VERSION}?arch={architecture}&os=linux");
    let library = |it: &Component| {
        json!({
            "type": "library",
            "bom-ref": it.purl,
            "purl": it.purl,
            "name": it.name,
            "version": it.version,
            "licenses": [{"expression": it.licence}],
        })
    };
    let purls = Vec::from_iter(components.iter().map(|it| &it.purl));
    let document = json!({
        "bomFormat": "CycloneDX",
        "specVersion": "1.5",
        "version": 1,
        "metadata": {"component": {
            "type": "application",
            "bom-ref": program,
            "purl": program,
            "name": "kubemoor",
            "version": VERSION,
            "licenses": [{"expression": env!("CARGO_PKG_LICENSE")}],
        }},
        "components": Value::from_iter(components.iter().map(library)),
        "dependencies": [{"ref": program, "dependsOn": purls}],
    });
    format!("{document:#}\n")
}

/// Every component with its licence, and then each distinct text once, under those that it covers.
pub(crate) fn licences(components: &[Component]) -> String {
    let mut page = format!(
        "kubemoor {VERSION} contains the software below. Where a component is published without a\n\
         licence file, the standard text of the licence that it names applies. The images' program\n\
         is linked statically with glibc; to link it with another, build kubemoor from its source.\n\n"
    );
    let mut texts = BTreeMap::<&str, Vec<&str>>::new();
    for it in components {
        page += &format!("{} {}: {}\n", it.name, it.version, it.licence);
        page.extend(it.credits.iter().map(|credit| format!("    {credit}\n")));
        for text in &it.terms {
            texts.entry(text).or_default().push(&it.name);
        }
    }
    for (text, names) in texts {
        page += &format!("\n{RULE}\nFrom {}\n{RULE}\n\n{text}\n", names.join(", "));
    }
    page
}
