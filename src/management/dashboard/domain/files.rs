//! A domain's `robots.txt`, `favicon.ico` and `.well-known/*`.

use askama::Template;

use super::DomainContext;
use crate::management::dashboard::context::{HandlerResult, PageContext};
use crate::management::dashboard::format::format_count_with_noun;
use crate::management::dashboard::page::{PageError, is_field_error};
use crate::management::form::Form;
use crate::service::{DomainFileView, MAX_DOMAIN_FILE_BYTES, NewDomainFile};

#[derive(Template)]
#[template(
    path = "domain_files.html",
    config = "src/management/dashboard/askama.toml"
)]
struct FilesPage<'a> {
    context: &'a PageContext<'a>,
    domain: &'a DomainContext<'a>,
    files: Vec<DomainFileView>,
    form: &'a Form,
    error: Option<&'a PageError>,
}

pub fn show_files_page(context: &PageContext) -> HandlerResult {
    render_files_page(&DomainContext::load(context)?, &Form::default(), None)
}

pub fn put_file(context: &PageContext) -> HandlerResult {
    let domain = &DomainContext::load(context)?;
    let (form, content) = context.parse_upload()?;
    let content_type = form.get_trimmed("contentType");
    let file = NewDomainFile {
        path: form.get("path").trim(),
        content_type: content_type.as_deref(),
        content: &content,
    };
    match context
        .services
        .domain_files
        .put_file(&context.principal, &domain.host, &file)
    {
        Ok(_) => domain.redirect_to_tab("files", "file-stored"),
        Err(error) => render_files_page(domain, &form, Some(&error.into())),
    }
}

pub fn remove_file(context: &PageContext) -> HandlerResult {
    let (domain, form) = (&DomainContext::load(context)?, context.form());
    match context.services.domain_files.remove_file(
        &context.principal,
        &domain.host,
        form.get("path"),
    ) {
        Ok(()) => domain.redirect_to_tab("files", "file-removed"),
        Err(error) => render_files_page(domain, &Form::default(), Some(&error.into())),
    }
}

fn render_files_page(
    domain: &DomainContext,
    form: &Form,
    error: Option<&PageError>,
) -> HandlerResult {
    let context = domain.context;
    let files = context
        .services
        .domain_files
        .list_files(&context.principal, &domain.host)?
        .files;
    domain.render_tab(
        "files",
        error,
        &FilesPage {
            context,
            domain,
            files,
            form,
            error,
        },
    )
}
