//! Lines up rows of cells in columns, as kubectl does.

use console::{Alignment, measure_text_width as width, pad_str};

/// The heading line, and a line for each row. A column that is empty in every row is left out. Cells must be safe to
/// print already, and may be coloured.
pub fn lines<const N: usize>(headings: [&str; N], rows: &[[String; N]]) -> Vec<String> {
    let widths: [usize; N] = std::array::from_fn(|column| {
        match rows.iter().map(|row| width(&row[column])).max().unwrap_or_default() {
            0 => 0,
            widest => widest.max(headings[column].len()),
        }
    });
    let line = |cells: &[String; N]| {
        let shown = cells.iter().zip(widths).filter(|(_, width)| *width > 0);
        let padded = shown.map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        Vec::from_iter(padded).join("  ").trim_end().to_owned()
    };
    std::iter::once(&headings.map(str::to_owned)).chain(rows).map(line).collect()
}
