//! The remedies in an import's messages, worded for the interface that displays them.

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Interface {
    /// Also the API, whose parameters are named like the flags and which `--server` calls.
    #[default]
    CommandLine,
    Dashboard,
}

pub(super) enum Remedy {
    AssignColumns,
    ChooseDateOrder,
    ChooseDomains,
    ChooseUrlList,
    Overwrite,
    ApplyRedirectMap,
    SetRootUrl,
    FetchFromProduct,
}

impl Interface {
    pub(super) fn describe_remedy(self, remedy: Remedy) -> &'static str {
        let (command_line_text, dashboard_text) = match remedy {
            Remedy::AssignColumns => (
                "say which column is which with --column NAME=FIELD, where FIELD is url, code, \
                 another field of a link, or ignore",
                "say which column is which under \"Columns\", then import again",
            ),
            Remedy::ChooseDateOrder => (
                "say which with --dates dmy or --dates mdy",
                "say which under \"Dates such as 03/04/2026\"",
            ),
            Remedy::ChooseDomains => (
                "put all links on one with --domain default or --domain HOST, or register those \
                 that keep their own codes: carom domains add",
                "put all links on one under \"Domain of every link\", or have those that keep \
                 their own codes added on the Domains page, such as",
            ),
            Remedy::ChooseUrlList => (
                "pass --format urls",
                "choose \"One URL a line\" under \"Format\"",
            ),
            Remedy::Overwrite => ("--overwrite", "\"Overwrite existing links\""),
            Remedy::ApplyRedirectMap => (
                "carom redirects apply FILE --domain HOST",
                "an administrator can upload the file to a domain's rules, on the Domains page",
            ),
            Remedy::SetRootUrl => (
                "set its target as the domain's rootUrl, with carom domains edit HOST --root-url URL",
                "enter its target (the domain's rootUrl) under \"Its root leads to\", on the Domains page",
            ),
            Remedy::FetchFromProduct => (
                "carom import --from shlink URL reads them from its API",
                "the JSON of its API has them",
            ),
        };
        match self {
            Self::CommandLine => command_line_text,
            Self::Dashboard => dashboard_text,
        }
    }
}
