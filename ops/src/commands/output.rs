//! How commands print: text for people, JSON for programs.

use std::io::{self, Write};

use serde::Serialize;

/// A longer cell pushes only its own row out of line.
const COLUMN_LIMIT: usize = 100;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Output {
    /// The form of the output
    #[arg(short, long, value_name = "FORMAT", default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub(crate) enum Format {
    Text,
    Json,
}

impl Output {
    pub(crate) fn is_text(self) -> bool {
        self.output == Format::Text
    }

    /// Prints `report` itself as JSON, or what `text` makes of it.
    pub(crate) fn print<T: Serialize>(
        self,
        report: &T,
        text: impl FnOnce(&T) -> String,
    ) -> anyhow::Result<()> {
        match self.output {
            Format::Text => print(&text(report)),
            Format::Json => print(&serde_json::to_string_pretty(report)?),
        }
    }
}

/// A reader that has left, such as `head`, is no error.
pub(crate) fn print(text: &str) -> anyhow::Result<()> {
    match writeln!(io::stdout(), "{}", text.trim_end()) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}

/// Others' words with nothing in them that a terminal would obey.
pub(crate) fn inert(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', " ")
}

/// Aligned columns, one line a row whatever the cells hold.
pub(crate) fn table<const N: usize>(
    head: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let printable = |cell: String| cell.replace(char::is_control, " ");
    let mut all = vec![head.map(String::from)];
    all.extend(rows.into_iter().map(|row| row.map(printable)));
    let widths: [usize; N] = std::array::from_fn(|column| {
        let widths = all.iter().map(|row| row[column].chars().count());
        widths.max().unwrap_or_default().min(COLUMN_LIMIT)
    });
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths);
        let line: String = cells.map(|(cell, n)| format!("{cell:n$}  ")).collect();
        format!("{}\n", line.trim_end())
    };
    all.iter().map(line).collect()
}
