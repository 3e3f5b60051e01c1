//! Collects the column names, skipped tables and paging information that one pass over a file
//! finds. It does work for each distinct set of columns, not for each row.

use super::ColumnAssignment;
use super::columns::ColumnMap;
use crate::service::import_export::{ImportFindings, ImportOptions, quote_input};

pub struct Survey<'a> {
    pub options: &'a ImportOptions,
    pub findings: ImportFindings,
    /// The user's assignments whose column has not been seen.
    pub unmatched_assignments: Vec<&'a ColumnAssignment>,
}

impl<'a> Survey<'a> {
    pub fn new(options: &'a ImportOptions) -> Self {
        Self {
            options,
            findings: ImportFindings::default(),
            unmatched_assignments: options.columns.iter().collect(),
        }
    }

    pub(super) fn add_columns(&mut self, columns: &ColumnMap) {
        for index in columns.list_unused_indexes() {
            self.findings.add_unused_column(&columns.names[index]);
        }
        self.add_product_and_names(columns);
    }

    pub(super) fn add_product_and_names(&mut self, columns: &ColumnMap) {
        if let Some(note) = columns.product.build_note(self.options.interface) {
            self.findings.add_note(&note);
        }
        (self.unmatched_assignments).retain(|assignment| {
            !columns
                .names
                .iter()
                .any(|name| assignment.matches_name(name))
        });
    }

    pub(super) fn add_skipped_table(&mut self, name: &str) {
        let name = quote_input(name);
        let note =
            format!("the table {name} is not imported: it has no columns for a code and a URL");
        self.findings.add_note(&note);
    }
}
