//! Tables on stdout.

use comfy_table::{Table, presets};

pub(crate) fn print<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) {
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(header)
        .add_rows(rows);
    println!("{}\n", table.trim_fmt());
}
