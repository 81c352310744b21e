//! The figures of a run, and the tables that sum up several.

pub const COLUMNS: [&str; 11] = [
    "time/s",
    "CPU/s",
    "RSS/MiB",
    "writes",
    "dry runs",
    "API CPU/s",
    "API MiB",
    "etcd CPU/s",
    "etcd MiB",
    "admissions",
    "conversions",
];

/// In the order of [`COLUMNS`].
pub type Figures = [f64; COLUMNS.len()];
/// Each phase, and then the whole.
pub type Run = Vec<(&'static str, Figures)>;

pub fn print_row(name: &str, cells: impl IntoIterator<Item = impl AsRef<str>>) {
    println!(
        "{name:17}{}",
        String::from_iter(cells.into_iter().map(|cell| format!("{:>14}", cell.as_ref())))
    );
}

pub fn number(value: f64) -> String {
    if value < 100.0 && value.fract() != 0.0 { format!("{value:.1}") } else { format!("{value:.0}") }
}

/// The median, and half the range.
fn middle(mut values: Vec<f64>) -> (f64, f64) {
    values.sort_by(f64::total_cmp);
    let last = values.len() - 1;
    (values[last / 2].midpoint(values[last.div_ceil(2)]), (values[last] - values[0]) / 2.0)
}

fn middle_of(runs: &[Run], row: usize, column: usize) -> (f64, f64) {
    middle(runs.iter().map(|run| run[row].1[column]).collect())
}

fn print_table(rows: &Run, cell: impl Fn(usize, usize) -> String) {
    print_row("phase", COLUMNS);
    for (row, (name, _)) in rows.iter().enumerate() {
        print_row(name, (0..COLUMNS.len()).map(|column| cell(row, column)));
    }
}

pub fn print_medians(runs: &[Run]) {
    print_table(&runs[0], |row, column| {
        let (median, spread) = middle_of(runs, row, column);
        format!("{} ±{}", number(median), number(spread))
    });
}

pub fn print_shares(own: &[Run], peer: &[Run]) {
    print_table(&own[0], |row, column| {
        let [own, peer] = [own, peer].map(|runs| middle_of(runs, row, column).0);
        if peer > 0.0 { format!("{:.2}", own / peer) } else { "-".to_owned() }
    });
}

#[test]
fn the_median_of_an_even_count_is_between_the_middle_two() {
    assert_eq!(middle(vec![3.0]), (3.0, 0.0));
    assert_eq!(middle(vec![9.0, 1.0, 2.0]), (2.0, 4.0));
    assert_eq!(middle(vec![4.0, 1.0, 2.0, 9.0]), (3.0, 4.0));
}
