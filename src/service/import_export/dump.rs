//! Dump and restore of a whole installation as JSON Lines, between SQLite and Postgres in any
//! direction.
//!
//! The file has a header, then each table's name and columns followed by its rows as arrays, then
//! the row count. It is written from one snapshot and loaded in one transaction. The tables are
//! read from the schema, so a new table needs no change here.

use std::io::{self, BufRead, Read, Write};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use super::{Error, Result, quote_input};
use crate::service::Services;
use crate::store::{ColumnType, ColumnValue, DbConnection, QueryTimeout, Store, Table};
use crate::text_input::decode_input;

/// A row may contain a packed batch of clicks.
const MAX_LINE_BYTES: u64 = 256 << 20;
const ROWS_PER_STATEMENT: usize = 10_000;
const BYTES_PER_STATEMENT: usize = 4 << 20;

#[derive(Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields, rename_all_fields = "camelCase")]
enum ControlLine {
    Header { carom_schema: i64 },
    Table { table: String, columns: Vec<String> },
    End { rows: u64 },
}

pub fn is_dump_header(line: &str) -> bool {
    line.starts_with('{') && line.contains("\"caromSchema\":")
}

/// `on_progress` is called for each row.
pub fn write_dump(
    services: &Services,
    writer: &mut dyn Write,
    on_progress: impl Fn(),
) -> Result<()> {
    write_snapshot(&services.store, writer, on_progress)
}

/// Like [`write_dump`], for a database of any schema version.
pub fn write_snapshot(store: &Store, writer: &mut dyn Write, on_progress: impl Fn()) -> Result<()> {
    let mut write_line = |line: &[u8]| writer.write_all(line).map_err(Error::Write);
    let encode_control_line = |line| format!("{}\n", serde_json::json!(line)).into_bytes();
    store.read_snapshot(QueryTimeout::Streaming, |db| {
        let carom_schema = db.get_schema_version()?;
        write_line(&encode_control_line(ControlLine::Header { carom_schema }))?;
        let (mut row_count, mut line) = (0, Vec::new());
        for table in db.list_exported_tables()? {
            let names = table.columns.iter().map(|column| column.name.clone());
            write_line(&encode_control_line(ControlLine::Table {
                table: table.name.clone(),
                columns: names.collect(),
            }))?;
            db.for_each_row(&table, |values| {
                line.clear();
                encode_row(values, &mut line).map_err(Error::Write)?;
                row_count += 1;
                on_progress();
                write_line(&line)
            })?;
        }
        write_line(&encode_control_line(ControlLine::End { rows: row_count }))
    })?;
    writer.flush().map_err(Error::Write)
}

fn encode_row(values: &[ColumnValue], line: &mut Vec<u8>) -> io::Result<()> {
    for (index, value) in values.iter().enumerate() {
        line.push(if index == 0 { b'[' } else { b',' });
        match value {
            ColumnValue::Null => line.extend(b"null"),
            ColumnValue::Int(number) => serde_json::to_writer(&mut *line, number)?,
            ColumnValue::Text(text) => serde_json::to_writer(&mut *line, text)?,
            ColumnValue::Blob(bytes) => write!(line, "\"{}\"", BASE64_STANDARD.encode(bytes))?,
        }
    }
    line.write_all(b"]\n")
}

/// Atomically loads the file into an installation that has no links. Returns the row count.
pub fn load_dump(services: &Services, input: impl Read, dry_run: bool) -> Result<u64> {
    load_in_transaction(services, input, dry_run, |db| {
        if !db.begin_restore()? {
            let reason = "the file contains a whole installation, and this database has links \
                          already: load it into an empty one, or export without --all";
            return Err(Error::File(reason.into()));
        }
        Ok(())
    })
}

/// Atomically replaces the whole installation with the file's. Unless `may_discard_links`, the
/// database must have no links and no domains. Returns the row count.
pub fn restore_dump(services: &Services, input: impl Read, may_discard_links: bool) -> Result<u64> {
    load_in_transaction(services, input, false, |db| {
        let is_empty = db.begin_restore()? && db.list_domains()?.is_empty();
        if !is_empty && !may_discard_links {
            let reason = "this database has links or domains: add --replace to discard them";
            return Err(Error::File(reason.into()));
        }
        Ok(db.clear_tables()?)
    })
}

fn load_in_transaction(
    services: &Services,
    input: impl Read,
    dry_run: bool,
    prepare_database: impl Fn(&mut DbConnection) -> Result<()>,
) -> Result<u64> {
    let mut input = Some(decode_input(input));
    let operation = |db: &mut DbConnection| {
        prepare_database(db)?;
        // A transaction may be retried, but input from a pipe cannot be read again.
        let connection_lost_error =
            || Error::File("the connection to the database was lost: import again".into());
        let previous_installation = db.get_installation()?;
        let row_count = load_tables(db, input.take().ok_or_else(connection_lost_error)?)?;
        db.finish_restore(&previous_installation)?;
        Ok(row_count)
    };
    let store = &services.store;
    match dry_run {
        true => store.run_and_roll_back(QueryTimeout::Streaming, operation),
        false => store.write(QueryTimeout::Streaming, operation),
    }
}

fn load_tables(db: &mut DbConnection, mut input: impl BufRead) -> Result<u64> {
    let mut tables = db.list_exported_tables()?;
    let mut table: Option<Table> = None;
    let (mut rows, mut buffered_bytes, mut row_count) = (Vec::new(), 0, 0);
    let (mut line, mut line_number) = (Vec::new(), 0);
    loop {
        line.clear();
        line_number += 1;
        let read_result = input
            .by_ref()
            .take(MAX_LINE_BYTES)
            .read_until(b'\n', &mut line);
        if read_result.map_err(Error::Read)? == 0 {
            return Err(Error::at_line(
                line_number,
                "the file is cut short, so nothing was imported",
            ));
        }
        if line_number == 1
            && !is_dump_header(&String::from_utf8_lossy(line.trim_ascii()))
            && !line.trim_ascii().is_empty()
        {
            let reason = "the file is not from `carom backup` or `carom export --all`";
            return Err(Error::File(reason.into()));
        }
        let corrupt_file_error =
            || Error::at_line(line_number, "the file is corrupt, so nothing was imported");
        let is_row = line.starts_with(b"[");
        if let Some(table) = &table
            && (!is_row
                || rows.len() >= ROWS_PER_STATEMENT
                || buffered_bytes >= BYTES_PER_STATEMENT)
        {
            db.restore_rows(table, &std::mem::take(&mut rows))?;
            buffered_bytes = 0;
        }
        if is_row {
            let row = table.as_ref().and_then(|table| decode_row(table, &line));
            rows.push(row.ok_or_else(corrupt_file_error)?);
            (buffered_bytes, row_count) = (buffered_bytes + line.len(), row_count + 1);
            continue;
        } else if line.trim_ascii().is_empty() {
            continue;
        }
        match serde_json::from_slice(&line).map_err(|_| corrupt_file_error())? {
            // Migrations only add tables, and columns that have a default.
            ControlLine::Header { carom_schema } if carom_schema <= db.get_schema_version()? => {}
            ControlLine::Header { .. } => {
                return Err(build_version_error(line_number, "its schema"));
            }
            ControlLine::Table {
                table: name,
                columns,
            } => {
                let index = tables.iter().position(|table| table.name == name);
                let matched_table =
                    index.and_then(|index| tables.swap_remove(index).with_columns(&columns));
                let unknown_table_error = || {
                    build_version_error(line_number, &format!("the table {}", quote_input(&name)))
                };
                db.prepare_table(table.insert(matched_table.ok_or_else(unknown_table_error)?))?;
            }
            ControlLine::End { rows } if rows == row_count => {
                return check_end_of_input(input, line_number).map(|()| row_count);
            }
            ControlLine::End { .. } => return Err(corrupt_file_error()),
        }
    }
}

/// Rejects data after the last line, such as a newer backup that was appended to the file.
fn check_end_of_input(input: impl BufRead, line_number: u64) -> Result<()> {
    for byte in input.bytes() {
        if !byte.map_err(Error::Read)?.is_ascii_whitespace() {
            let reason = "more data follows the end of the backup, so nothing was imported";
            return Err(Error::at_line(line_number, reason));
        }
    }
    Ok(())
}

fn decode_row(table: &Table, line: &[u8]) -> Option<Vec<ColumnValue<'static>>> {
    let values: Vec<Json> = serde_json::from_slice(line).ok()?;
    if values.len() != table.columns.len() {
        return None;
    }
    let types = table.columns.iter().map(|column| column.column_type);
    let decode_value = |pair| match pair {
        (Json::Null, _) => Some(ColumnValue::Null),
        (Json::Number(number), ColumnType::Int) => number.as_i64().map(ColumnValue::Int),
        (Json::String(text), ColumnType::Text) => Some(ColumnValue::Text(text.into())),
        (Json::String(text), ColumnType::Blob) => {
            Some(ColumnValue::Blob(BASE64_STANDARD.decode(text).ok()?.into()))
        }
        _ => None,
    };
    values.into_iter().zip(types).map(decode_value).collect()
}

fn build_version_error(line: u64, subject: &str) -> Error {
    let reason = format!("{subject} is from a newer version of carom: upgrade before importing");
    Error::at_line(line, reason)
}

/// Invalidates all caches and skips ids that may have been issued. Call it after a backup restore.
pub fn start_new_epoch(services: &Services) -> Result<()> {
    let store = &services.store;
    // If a node ends this epoch first, the effect is the same.
    let epoch = store
        .read(QueryTimeout::Interactive, |db| db.read_log_head(0))?
        .log_position
        .epoch;
    store.write(QueryTimeout::Background, |db| db.rotate_epoch(epoch, 0))?;
    Ok(())
}
