//! What an operator sees of a running controller: metrics, the dashboard and `kubemoor status`.

mod prometheus;
mod reference;
mod stage;
mod status;

use std::fs;

use anyhow::Result;
use serde_json::Value;

/// The items of an array, or none.
pub(crate) fn items(array: &Value) -> impl Iterator<Item = &Value> {
    array.as_array().into_iter().flatten()
}

/// The rows that begin with code in the tables of a reference page, without their backticks.
pub(crate) fn table_rows(page: &str) -> Result<Vec<Vec<String>>> {
    let path = format!("{}/../../docs/reference/{page}", env!("CARGO_MANIFEST_DIR"));
    let cells = |line: &str| {
        let cells = line.split('|').skip(1);
        cells.map(|cell| cell.trim().replace('`', "")).collect()
    };
    let text = fs::read_to_string(path)?;
    let rows = text.lines().filter(|line| line.starts_with("| `"));
    Ok(rows.map(cells).collect())
}
