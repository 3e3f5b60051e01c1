//! Formats one table of an analytics report as CSV. No cell is a spreadsheet formula.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::TopLink;
use super::import_export::escape_formula;
use crate::clicks::timeseries::Analytics;

pub const CSV_MEDIA_TYPE: &str = "text/csv; charset=utf-8";

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum AnalyticsTable {
    #[default]
    Series,
    Referrers,
    Countries,
    Browsers,
    Systems,
    Devices,
    Targets,
    TopLinks,
}

impl AnalyticsTable {
    /// `top_links` is empty for the report of one link.
    pub fn format_csv(self, analytics: &Analytics, top_links: &[TopLink]) -> String {
        let shares = match self {
            Self::Series => {
                let rows = analytics.series.iter().map(|point| {
                    let start = point.start.as_deref().unwrap_or("(imported)").to_owned();
                    let [clicks, bots, visitors] =
                        [point.clicks, point.bots, point.visitors].map(|count| count.to_string());
                    [start, clicks, bots, visitors]
                });
                return format_rows(["start", "clicks", "bots", "visitors"], rows);
            }
            Self::TopLinks => {
                let rows = top_links.iter().map(|link| {
                    let title = link.title.clone().unwrap_or_default();
                    [
                        link.short_url.clone(),
                        link.url.clone(),
                        title,
                        link.clicks.to_string(),
                    ]
                });
                return format_rows(["shortUrl", "url", "title", "clicks"], rows);
            }
            Self::Referrers => &analytics.referrers,
            Self::Countries => &analytics.countries,
            Self::Browsers => &analytics.browsers,
            Self::Systems => &analytics.systems,
            Self::Devices => &analytics.devices,
            Self::Targets => &analytics.targets,
        };
        let rows = shares
            .iter()
            .map(|share| [share.name.clone(), share.clicks.to_string()]);
        format_rows(["name", "clicks"], rows)
    }
}

fn format_rows<const N: usize>(
    header: [&str; N],
    rows: impl Iterator<Item = [String; N]>,
) -> String {
    let mut writer = csv::Writer::from_writer(Vec::new());
    for row in std::iter::once(header.map(String::from)).chain(rows) {
        let cells = row.map(|cell| escape_formula(&cell).into_owned());
        writer
            .write_record(cells)
            .expect("a write to a Vec cannot fail");
    }
    let bytes = writer.into_inner().expect("a write to a Vec cannot fail");
    String::from_utf8(bytes).expect("every cell is UTF-8")
}
