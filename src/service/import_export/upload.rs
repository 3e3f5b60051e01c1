//! Imports a file uploaded in an HTTP request, for the API and the dashboard.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};

use super::{
    Error, FileLayout, Import, ImportFindings, ImportOptions, ImportRemark, ImportSinks,
    ImportSummary, Result,
};
use crate::auth::Principal;
use crate::service::Services;

const MAX_REMARKS: usize = 10_000;
/// Each takes tens of milliseconds to hash.
const MAX_PASSWORDS: u64 = 1_000;

pub struct UploadResult {
    pub summary: ImportSummary,
    pub findings: ImportFindings,
    pub remarks: Vec<ImportRemark>,
    pub output: Option<WrittenFile>,
    pub rejects: Option<WrittenFile>,
}

pub struct WrittenFile {
    pub bytes: Vec<u8>,
    pub extension: &'static str,
}

#[derive(Serialize, Deserialize, utoipa::ToSchema)]
#[schema(as = ImportReport)]
#[serde(rename_all = "camelCase")]
pub struct ImportReport {
    #[serde(flatten)]
    pub summary: ImportSummary,
    #[serde(flatten)]
    pub findings: ImportFindings,
    /// The first 10,000.
    pub remarks: Vec<ImportRemark>,
    /// The file's rows with their short URLs, if requested.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output: Option<String>,
    /// The exact bytes of `output`, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub output_base64: Option<String>,
    /// The rows that were not imported, to fix and upload again.
    pub rejects: Option<String>,
    /// The exact bytes of `rejects`, if they are not UTF-8.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rejects_base64: Option<String>,
}

impl From<UploadResult> for ImportReport {
    fn from(result: UploadResult) -> Self {
        let encode_file =
            |file: Option<WrittenFile>| match file.map(|file| String::from_utf8(file.bytes)) {
                None => (None, None),
                Some(Ok(text)) => (Some(text), None),
                Some(Err(error)) => (
                    Some(String::from_utf8_lossy(error.as_bytes()).into_owned()),
                    Some(BASE64_STANDARD.encode(error.as_bytes())),
                ),
            };
        let (output, output_base64) = encode_file(result.output);
        let (rejects, rejects_base64) = encode_file(result.rejects);
        Self {
            summary: result.summary,
            findings: result.findings,
            remarks: result.remarks,
            output,
            output_base64,
            rejects,
            rejects_base64,
        }
    }
}

impl ImportReport {
    /// Returns the bytes of the output and of the rejects.
    pub fn decode_files(&self) -> Result<[Option<Vec<u8>>; 2], base64::DecodeError> {
        let decode_file = |text: &Option<String>, base64: &Option<String>| match base64 {
            Some(base64) => BASE64_STANDARD.decode(base64).map(Some),
            None => Ok(text.clone().map(String::into_bytes)),
        };
        Ok([
            decode_file(&self.output, &self.output_base64)?,
            decode_file(&self.rejects, &self.rejects_base64)?,
        ])
    }
}

/// Charges the file's links to the principal's rate limit, like a batch create.
pub fn import_upload(
    services: &Services,
    (principal, client_address): (&Principal, IpAddr),
    file: &[u8],
    options: &ImportOptions,
    include_output: bool,
) -> Result<UploadResult> {
    let layout = FileLayout::detect_format(file, options)?;
    let mut import = Import::new(services, principal, options, &layout)?;
    let counts = import.prescan_input(file, true)?;
    if counts.password_count > MAX_PASSWORDS {
        let reason = format!("one request can set {MAX_PASSWORDS} passwords: split the file");
        return Err(Error::File(reason));
    }
    if !options.dry_run && counts.link_count > 0 {
        services.links.check_rate_limit(
            principal,
            client_address,
            counts.link_count.try_into().unwrap_or(u32::MAX),
        )?;
    }
    let (mut summary, mut remarks) = (ImportSummary::default(), Vec::new());
    let (mut output, mut rejects) = (include_output.then(Vec::new), Vec::new());
    let sinks = ImportSinks {
        output: output.as_mut().map(|buffer| buffer as _),
        rejects: Some(&mut rejects),
        on_remark: &mut |remark| {
            if remarks.len() < MAX_REMARKS {
                remarks.push(remark);
            }
        },
        summary: &mut summary,
    };
    let findings = import.run(file, sinks)?;
    Ok(UploadResult {
        output: output.map(|bytes| WrittenFile {
            bytes,
            extension: layout.get_output_extension(),
        }),
        rejects: (summary.rejected > 0).then(|| WrittenFile {
            bytes: rejects,
            extension: layout.get_rejects_extension(),
        }),
        summary,
        findings,
        remarks,
    })
}
