//! Search and pagination for the pages that list hosts, by the query parameters `q` and `page`.
//!
//! Their forms repeat both parameters in the action URL, so that a submission returns to its page.

use super::context::PageContext;
use crate::management::form::Form;
use crate::service;

const HOSTS_PER_PAGE: usize = 50;

pub(super) struct HostPage<Item> {
    pub items: Vec<Item>,
    pub search_text: String,
    /// Of all pages, before the search.
    total_count: usize,
    /// Starts at 1.
    pub page_number: usize,
    pub page_count: usize,
    pub path: &'static str,
}

impl<Item> HostPage<Item> {
    /// Selects the requested page of `items`, or the nearest one that exists.
    pub fn select_page(
        context: &PageContext,
        path: &'static str,
        mut items: Vec<Item>,
        get_host: fn(&Item) -> &str,
    ) -> service::Result<Self> {
        let search_text = context.query.get("q").trim().to_lowercase();
        let total_count = items.len();
        items.retain(|item| get_host(item).contains(&search_text));
        let page_count = items.len().div_ceil(HOSTS_PER_PAGE).max(1);
        let requested_number = context.query.parse_number::<usize>("page")?;
        let page_number = requested_number.unwrap_or(1).clamp(1, page_count);
        let items = items.into_iter().skip((page_number - 1) * HOSTS_PER_PAGE);
        Ok(Self {
            items: items.take(HOSTS_PER_PAGE).collect(),
            search_text,
            total_count,
            page_number,
            page_count,
            path,
        })
    }

    pub fn has_search_form(&self) -> bool {
        self.total_count > HOSTS_PER_PAGE || !self.search_text.is_empty()
    }

    /// Returns the action URL of a form that is posted to `path`.
    pub fn build_action_url(&self, path: &str) -> String {
        self.build_url(path, self.page_number)
    }

    pub fn build_previous_url(&self) -> Option<String> {
        (self.page_number > 1).then(|| self.build_url(self.path, self.page_number - 1))
    }

    pub fn build_next_url(&self) -> Option<String> {
        (self.page_number < self.page_count)
            .then(|| self.build_url(self.path, self.page_number + 1))
    }

    fn build_url(&self, path: &str, page_number: usize) -> String {
        let mut query = Form::from_pairs(&[("q", &self.search_text)]);
        if page_number > 1 {
            query.add_field("page", page_number);
        }
        query.to_url(path)
    }
}

/// Returns the URL of the page at `path` from which the request's form was submitted.
pub(super) fn build_return_url(context: &PageContext, path: &str) -> String {
    Form::from_pairs(&["q", "page"].map(|name| (name, context.query.get(name)))).to_url(path)
}
