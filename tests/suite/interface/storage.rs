//! Records what the binary stores: the ledger, the evidence log, `MEMORY.md` and the undo journal.

use std::{fs, os::unix::fs::MetadataExt, time::UNIX_EPOCH};

use regex::Regex;
use rusqlite::{Connection, types::ValueRef};
use serde_json::{Value, json};

use super::recorder::Recorder;

#[test]
fn ledger_schema_matches_snapshot() {
    let mut recorder = Recorder::new("");
    recorder.project.run(&["pause"]).assert_exit_code(0);
    let connection = Connection::open(recorder.project.home.file_path("ledger.db")).unwrap();
    let columns = "SELECT 'table ' || t.name AS label, c.name || ': ' || c.type || iif(c.`notnull`, ' NOT NULL', '')
                       || iif(c.pk, ' PRIMARY KEY', '') || coalesce(' DEFAULT ' || c.dflt_value, '') AS text
                   FROM sqlite_schema t, pragma_table_info(t.name) c WHERE t.type = 'table'";
    let indexes = "SELECT 'table ' || t.tbl_name AS label,
                       'index ' || t.name || ': ' || group_concat(coalesce(c.name, '?'), ', ' ORDER BY c.seqno) AS text
                   FROM sqlite_schema t, pragma_index_info(t.name) c WHERE t.type = 'index' GROUP BY t.name";
    for row in [columns, indexes].into_iter().flat_map(|query| query_rows(&connection, query)) {
        recorder.record_line(row["label"].as_str().unwrap(), row["text"].as_str().unwrap());
    }
    recorder.assert_snapshot("ledger_schema");
}

/// The journal's binary format (postcard) has no field names, so the snapshot records its raw bytes.
#[test]
fn undo_journal_matches_snapshot() {
    let mut recorder = Recorder::new("");
    recorder.run_script("undo_journal", &[]);
    let directory = recorder.project.file_path(".sentinel/undo");
    let log_entry: Value = serde_json::from_str(&recorder.project.read_file(".sentinel/log.jsonl")).unwrap();
    let batch_id = log_entry["data"]["batch"].as_str().unwrap();
    let bytes = fs::read(directory.join(batch_id)).unwrap();

    let metadata = fs::metadata(&directory).unwrap();
    let mut trailer = encode_varint(metadata.ino());
    trailer.push(metadata.created().is_ok().into());
    if let Ok(creation_time) = metadata.created() {
        let since_epoch = creation_time.duration_since(UNIX_EPOCH).unwrap();
        trailer.extend(encode_varint(since_epoch.as_secs()));
        trailer.extend(encode_varint(since_epoch.subsec_nanos().into()));
    }
    let body = bytes.strip_suffix(&trailer[..]).expect("the journal ends with its directory's inode and creation time");
    let commit_id = recorder.project.run_shell("git rev-parse HEAD").stdout;
    let text = body.escape_ascii().to_string().replace(batch_id, "<batch>").replace(commit_id.trim(), "<commit>");
    recorder.record_line("undo journal", &text);
    recorder.assert_snapshot("undo_journal");
}

impl Recorder {
    /// Records the shape of each record in the project's evidence log, under its kind and event.
    pub(crate) fn record_evidence_log(&mut self) {
        let log = fs::read_to_string(self.project.file_path(".sentinel/log.jsonl")).unwrap_or_default();
        for line in log.lines() {
            let record: Value = serde_json::from_str(line).unwrap();
            let kind = record["kind"].as_str().unwrap_or("damaged");
            let label = match record["data"]["event"].as_str() {
                Some(event) => format!("evidence {kind}/{event}"),
                None => format!("evidence {kind}"),
            };
            self.record_json(&label, &record);
        }
    }

    /// Records the table headers of `MEMORY.md`, if it exists, and the keys and operations of its file entries.
    pub(crate) fn record_memory_file(&mut self) {
        let text = fs::read_to_string(self.project.file_path("MEMORY.md")).unwrap_or_default();
        let syntax = Regex::new(r"(?m)^(\| Timestamp .*|<!-- [\w:-]+|(op|exists)=\w+|\w+=)").unwrap();
        for token in syntax.find_iter(&text) {
            self.record_line("MEMORY.md", token.as_str());
        }
    }

    /// Records the shape of each row in the ledger, including the JSON stored in text columns.
    pub(crate) fn record_ledger_rows(&mut self) {
        let connection = Connection::open(self.project.home.file_path("ledger.db")).unwrap();
        for table in query_rows(&connection, "SELECT name FROM sqlite_schema WHERE type = 'table'") {
            let table_name = table["name"].as_str().unwrap();
            for row in query_rows(&connection, &format!("SELECT * FROM {table_name}")) {
                self.record_json(&format!("ledger {table_name}"), &row);
            }
        }
    }
}

/// Returns each row of `query` as an object keyed by column name.
fn query_rows(connection: &Connection, query: &str) -> Vec<Value> {
    let mut statement = connection.prepare(query).unwrap();
    let column_names: Vec<_> = statement.column_names().map(String::from).collect();
    let rows = statement.query_map([], |row| {
        Ok(column_names.iter().map(|name| (name, convert_cell(row.get_ref_unwrap(name.as_str())))).collect())
    });
    rows.unwrap().map(Result::unwrap).collect()
}

fn convert_cell(cell: ValueRef) -> Value {
    match cell {
        ValueRef::Null => Value::Null,
        ValueRef::Integer(number) => json!(number),
        ValueRef::Real(number) => json!(number),
        ValueRef::Text(bytes) | ValueRef::Blob(bytes) => match serde_json::from_slice(bytes) {
            Ok(document @ (Value::Object(_) | Value::Array(_))) => document,
            _ => json!(String::from_utf8_lossy(bytes)),
        },
    }
}

/// Encodes `number` as an unsigned LEB128 integer, as postcard does.
fn encode_varint(mut number: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    while number >= 0x80 {
        bytes.push(number.to_le_bytes()[0] | 0x80);
        number >>= 7;
    }
    bytes.push(number.to_le_bytes()[0]);
    bytes
}
