//! Command output. Control characters in user-supplied text are always escaped before they reach a
//! terminal.

use std::fmt::{Display, Write as _};
use std::io::{self, Write};

use comfy_table::Table;
use comfy_table::presets::NOTHING;
use icu_properties::CodePointSetData;
use icu_properties::props::BidiControl;
use jiff::Timestamp;
use serde::Serialize;

#[derive(clap::Args)]
#[group(id = "output")]
pub struct OutputArgs {
    /// Print one line of JSON, in the API's response format
    #[arg(long, env = "CAROM_JSON", global = true)]
    pub json: bool,
}

impl OutputArgs {
    /// Prints `value` as JSON with `--json`, and the result of `format_text` otherwise.
    pub fn print(
        &self,
        value: &impl Serialize,
        format_text: impl FnOnce() -> EscapedText,
    ) -> io::Result<()> {
        let text = match self.json {
            // JSON escapes only the first 32 control characters, so the others are escaped here.
            true => {
                escape_control_chars(&serde_json::to_string(value)?, |character| {
                    format!("\\u{:04x}", character as u32)
                }) + "\n"
            }
            false => format_text().0,
        };
        io::stdout().write_all(text.as_bytes())
    }
}

/// Lines of text whose control characters are escaped.
pub struct EscapedText(String);

impl EscapedText {
    pub fn line(line: impl Display) -> Self {
        Self(escape_for_terminal(&line.to_string()) + "\n")
    }

    pub fn from_lines(lines: impl IntoIterator<Item = String>) -> Self {
        Self(lines.into_iter().map(|line| Self::line(line).0).collect())
    }

    pub fn print(&self) -> io::Result<()> {
        io::stdout().write_all(self.0.as_bytes())
    }

    /// Formats one name and value per line, omitting values that are `None`.
    pub fn from_fields<'a>(rows: impl IntoIterator<Item = (&'a str, Option<String>)>) -> Self {
        let mut text = String::new();
        for (name, value) in rows {
            if let Some(value) = value {
                _ = writeln!(text, "{name:12}{}", escape_for_terminal(&value));
            }
        }
        Self(text)
    }

    /// Appends `section` after an empty line.
    pub fn append_section(self, section: Self) -> Self {
        Self(self.0 + "\n" + &section.0)
    }

    /// Formats a table whose columns are aligned by display width.
    pub fn from_table<const N: usize>(
        header: [&str; N],
        rows: impl Iterator<Item = [String; N]>,
    ) -> Self {
        let mut table = Table::new();
        table.load_style(NOTHING).set_header(header);
        table.add_rows(rows.map(|row| row.map(|cell| escape_for_terminal(&cell))));
        for column in table.column_iter_mut() {
            column.set_padding((0, 2));
        }
        Self(table.trim_fmt() + "\n")
    }
}

/// Prints an escaped line to stderr, so that stdout stays machine-readable.
pub fn print_to_stderr(line: impl Display) {
    // A write error on stderr cannot be reported anywhere.
    drop(io::stderr().write_all(EscapedText::line(line).0.as_bytes()));
}

/// Formats `timestamp` with a precision of one second.
pub fn format_timestamp(timestamp: Timestamp) -> String {
    format!("{timestamp:.0}")
}

pub fn format_or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

pub fn truncate_with_ellipsis(text: &str, max_chars: usize) -> String {
    match text.chars().nth(max_chars) {
        Some(_) => text.chars().take(max_chars - 1).chain(['…']).collect(),
        None => text.to_owned(),
    }
}

fn escape_for_terminal(text: &str) -> String {
    escape_control_chars(text, |character| character.escape_default().to_string())
}

/// Applies `escape` to control characters, line and paragraph separators, and bidi controls.
fn escape_control_chars(text: &str, escape: fn(char) -> String) -> String {
    let bidi_controls = CodePointSetData::new::<BidiControl>();
    let mut escaped_text = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control()
            || matches!(character, '\u{2028}' | '\u{2029}')
            || bidi_controls.contains(character)
        {
            escaped_text += &escape(character);
        } else {
            escaped_text.push(character);
        }
    }
    escaped_text
}
