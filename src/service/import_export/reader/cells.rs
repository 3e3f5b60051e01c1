//! One row of any format, as a text for each field.

use std::borrow::Cow;

use super::Column;

#[derive(Default)]
pub struct Cells<'a> {
    pub(super) texts: [Option<Cow<'a, str>>; Column::COUNT],
    /// The columns for which `texts` has a value.
    pub(super) present_columns: ColumnSet,
    /// Whether the file is a carom export, whose cells are taken literally.
    pub is_native_export: bool,
    /// Warnings about behaviour that the row specifies and the imported link will not have.
    pub warnings: Vec<Cow<'static, str>>,
    /// The name of an unused column that may be the code of this row, which has none.
    pub possible_code_column: Option<String>,
}

impl<'a> Cells<'a> {
    pub fn from_redirect(source: impl Into<Cow<'a, str>>, target: impl Into<Cow<'a, str>>) -> Self {
        let mut cells = Self::default();
        cells.set(Column::ShortUrl, source);
        cells.set(Column::Url, target);
        cells
    }

    pub fn set(&mut self, column: Column, text: impl Into<Cow<'a, str>>) {
        self.texts[column as usize] = Some(text.into());
        self.present_columns.insert(column as usize);
    }

    /// The outer `None` is a missing column, and the inner `None` is an empty cell.
    pub fn get_nullable(&self, column: Column) -> Option<Option<&str>> {
        let text = self.texts[column as usize].as_deref()?;
        let is_verbatim = self.is_native_export && column == Column::Title;
        let text = if is_verbatim { text } else { text.trim() };
        let is_null = is_sql_null(text) && !self.is_native_export && column != Column::Code;
        Some(Some(text).filter(|text| !text.is_empty() && !is_null))
    }

    pub fn get(&self, column: Column) -> Option<&str> {
        self.get_nullable(column).flatten()
    }

    pub fn get_present_columns(&self) -> ColumnSet {
        self.present_columns
    }
}

#[derive(Clone, Copy, Default)]
pub struct ColumnSet(u64);

const _: () = assert!(Column::COUNT <= u64::BITS as usize);

impl ColumnSet {
    pub(super) fn insert(&mut self, column_index: usize) {
        self.0 |= 1 << column_index;
    }

    pub fn contains(self, column: Column) -> bool {
        self.0 >> column as usize & 1 == 1
    }
}

/// Database dumps write a null as `NULL`, or as a backslash followed by `N`.
pub fn is_sql_null(text: &str) -> bool {
    matches!(text, "NULL" | "\\N")
}
