//! A few seeds of the fault campaign, and a week of churn.

use std::{fs, path::Path, process::Command};

#[test]
fn each_cloud_and_all_together_keep_the_rules() {
    let mut campaign = Command::new(env!("CARGO_BIN_EXE_kubemoor-chaos"));
    let output = campaign.arg("--seeds=4").output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("4 of 4 seeds passed"), "{output:?}");
}

#[test]
fn the_heap_is_level_over_a_week_of_churn_on_three_clouds() {
    let mut campaign = Command::new(env!("CARGO_BIN_EXE_kubemoor-chaos"));
    let output = campaign.args(["--week=2", "--seed=7"]).output().unwrap();
    let said = String::from_utf8_lossy(&output.stdout);
    assert!(said.contains("The heap is level"), "{output:?}");
}

#[test]
fn every_deliberate_break_still_fits_the_code() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let patches: Vec<_> = fs::read_dir(folder.join("breaks")).unwrap().collect();
    assert!(patches.len() >= 4);
    for patch in patches {
        let (path, mut source) = (patch.unwrap().path(), String::new());
        for line in fs::read_to_string(&path).unwrap().lines() {
            if let Some(file) = line.strip_prefix("--- a/") {
                source = fs::read_to_string(folder.join("../..").join(file)).unwrap();
            } else if let Some(old) = line.strip_prefix([' ', '-']) {
                assert!(source.contains(old), "{}: {old}", path.display());
            }
        }
    }
}
