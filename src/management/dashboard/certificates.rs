//! The dashboard page for automatic certificates.

use askama::Template;

use super::context::{HandlerResult, PageContext};
use super::host_page::{HostPage, build_return_url};
use super::page;
use crate::service::{CertificateState, CertificateView};

const CERTIFICATES_PATH: &str = "/admin/domains/certificates";

#[derive(Template)]
#[template(
    path = "certificates.html",
    config = "src/management/dashboard/askama.toml"
)]
struct CertificatesPage<'a> {
    context: &'a PageContext<'a>,
    hosts: HostPage<CertificateView>,
}

/// Lists the hosts with an error first.
pub(super) fn show_certificates_page(context: &PageContext) -> HandlerResult {
    let service = &context.services.certificates;
    let mut certificates = service.list_certificates(&context.principal)?.certificates;
    certificates.sort_by_key(|view| view.last_error.is_none());
    let page = CertificatesPage {
        context,
        hosts: HostPage::select_page(context, CERTIFICATES_PATH, certificates, |view| &view.host)?,
    };
    context.render_page("Certificates", None, &page)
}

pub(super) fn renew_certificate(context: &PageContext) -> HandlerResult {
    let service = &context.services.certificates;
    service.renew_certificate(&context.principal, context.form().get("host"))?;
    let return_url = build_return_url(context, CERTIFICATES_PATH);
    Ok(page::redirect_with_notice(&return_url, "ordered"))
}

/// Returns the CSS class of a certificate's badge.
pub(super) fn get_badge_class(view: &CertificateView) -> &'static str {
    match view.state {
        CertificateState::Pending => "",
        CertificateState::Valid if view.last_error.is_none() => "success",
        CertificateState::Valid => "warning",
        CertificateState::Failed | CertificateState::Expired => "error",
    }
}
