//! Exports records as CSV for a spreadsheet. Paths and messages come from agents and sellers, so cells are escaped to
//! prevent formula injection.

use std::io::{self, Stdout, Write};

use anyhow::Result;
use serde::Serialize;
use serde_json::Value;

use crate::text::escape_unprintable;

/// The number of digits above which a spreadsheet rounds a number, such as a Permit2 nonce.
const MAX_EXACT_DIGITS: usize = 15;

/// The number of payments that an export fetches and writes at a time.
pub const EXPORT_PAGE_SIZE: u32 = 2000;

/// The columns of a payment export.
#[rustfmt::skip]
pub const PAYMENT_COLUMNS: &[&str] = &[
    "id", "at", "agent", "host", "path", "amount_usd", "signed_usd", "state", "delivery", "status", "basis", "scheme",
    "method", "network", "asset", "amount_atomic", "pay_to", "payer", "nonce", "transaction", "proof", "evidence",
];
/// The columns of a refusal export.
pub const REFUSAL_COLUMNS: &[&str] =
    &["at", "agent", "host", "path", "amount_usd", "decision", "code", "message", "approval_id"];

/// Writes serializable records as CSV rows. Each column is a field of the record's JSON form.
pub struct CsvExporter<W: Write = Stdout> {
    writer: csv::Writer<W>,
    columns: &'static [&'static str],
}

impl CsvExporter {
    /// Creates an exporter to standard output, and writes the header row of `columns`.
    pub fn for_stdout(columns: &'static [&'static str]) -> Result<Self> {
        Self::with_header(io::stdout(), columns)
    }
}

impl<W: Write> CsvExporter<W> {
    /// Creates an exporter to `output`, and writes the header row of `columns`.
    pub fn with_header(output: W, columns: &'static [&'static str]) -> Result<Self> {
        let mut exporter = Self::without_header(output, columns);
        exporter.write_row(columns.iter().map(|name| name.to_string()).collect())?;
        Ok(exporter)
    }

    /// Creates an exporter that appends rows to `output`, for an export whose header has already been written.
    pub fn without_header(output: W, columns: &'static [&'static str]) -> Self {
        // Quoting text prevents a semicolon from starting a new cell in locales where it is the separator.
        Self { writer: csv::WriterBuilder::new().quote_style(csv::QuoteStyle::NonNumeric).from_writer(output), columns }
    }

    /// Writes `record` as one row. A field that it lacks is an empty cell.
    pub fn write_record(&mut self, record: &impl Serialize) -> Result<()> {
        let record = serde_json::to_value(record)?;
        self.write_row(self.columns.iter().map(|name| format_cell(&record[name])).collect())
    }

    /// Flushes the buffered rows.
    pub fn finish(mut self) -> Result<()> {
        Ok(self.writer.flush()?)
    }

    fn write_row(&mut self, cells: Vec<String>) -> Result<()> {
        // The I/O error is unwrapped so that the caller can recognize a broken pipe.
        self.writer.write_record(cells).map_err(|error| match error.into_kind() {
            csv::ErrorKind::Io(error) => error.into(),
            kind => anyhow::anyhow!("cannot write CSV: {kind:?}"),
        })
    }
}

/// Formats `value`, with a leading apostrophe if a spreadsheet would evaluate or round it.
fn format_cell(value: &Value) -> String {
    let text = match value {
        Value::Null => String::new(),
        Value::String(text) => escape_unprintable(text),
        _ => value.to_string(),
    };
    let is_long_number = text.len() > MAX_EXACT_DIGITS && text.bytes().all(|byte| byte.is_ascii_digit());
    if is_long_number || text.trim_start().starts_with(['=', '+', '-', '@']) { format!("'{text}") } else { text }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escapes_formulas_and_long_numbers() {
        for text in ["=1+1", " +1", "-cmd", "@SUM(A1)", "1234567890123456"] {
            assert_eq!(format_cell(&text.into()), format!("'{text}"));
        }
        assert_eq!(
            [format_cell(&"0.25".into()), format_cell(&"\t=1".into()), format_cell(&Value::Null)],
            ["0.25", "\\t=1", ""]
        );
    }
}
