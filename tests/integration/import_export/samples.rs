//! A file in the shape of each product's export, and what importing it must result in. The command,
//! the API and the dashboard run the same checks.

use serde_json::{Value, json};

use super::{Workspace, parse_json_lines};
use crate::support::{Backend, Node, wait_until};

pub struct Sample {
    pub name: &'static str,
    /// `~` stands for [`SITE`].
    file: &'static [u8],
    /// Created links and rejected rows.
    pub counts: [u64; 2],
    /// Texts that the report contains, without quotation marks or flags.
    pub messages: &'static [&'static str],
    /// The fields of each link's export, with `~` for [`SITE`].
    links: Value,
    /// Request paths, and their status or location.
    responses: &'static [(&'static str, &'static str)],
}

const SITE: &str = "https://www.example.org";
pub const UNKNOWN_HEADER_CSV: &str = "Page,Handle\nhttps://www.example.org/jobs,jobs\n";
pub const LATIN1_CSV: &[u8] = b"url,code,r\xe9gion\nhttps://www.example.org/k\xf6ln,cgn,\n";

impl Sample {
    pub fn build_file(&self) -> Vec<u8> {
        Vec::from_iter(self.file.split(|&byte| byte == b'~')).join(SITE.as_bytes())
    }

    #[track_caller]
    pub fn assert_result(&self, node: &Node, report: &str) {
        let name = self.name;
        for message in self.messages {
            assert!(report.contains(message), "{name}: {message} in {report}");
        }
        let export = node.api_client().get(&format!("/api/v1/export?tag={name}"));
        let links = parse_json_lines(&export.text());
        let expected_links: Vec<Value> =
            serde_json::from_str(&self.links.to_string().replace('~', SITE)).unwrap();
        assert_eq!(
            links.len(),
            expected_links.len(),
            "{name}: {links:?} {report}"
        );
        for (link, expected) in links.iter().zip(&expected_links) {
            for (field, value) in expected.as_object().unwrap() {
                assert_eq!(&link[field], value, "{name}: {field} of {link}");
            }
        }
        for (path, expected) in self.responses {
            wait_until(&format!("{path} responds with {expected}"), || {
                let (response, expected) = (node.get(path), expected.replace('~', SITE));
                response.location() == Some(&expected) || response.status.to_string() == expected
            });
        }
    }
}

/// No two samples share a code, so that one node can import them all.
#[rustfmt::skip]
pub fn list_samples() -> Vec<Sample> {
    let sample = |name, file: &'static str, counts, messages, links, responses| {
        Sample { name, file: file.as_bytes(), counts, messages, links, responses }
    };
    let long_text = "語".repeat(400);
    let with_long_text = |file: &str| &*file.replace("LONG", &long_text).leak();
    vec![
        sample("moved", "Redirect from,Redirect to\n/prices,~/plans\n/team/,~/people\n", [2, 0], &[],
            json!([{ "code": "prices" }, { "code": "team" }]), &[("/prices", "~/plans")]),
        sample("sheet", "Long URL,Custom alias,Name,Expiration,Labels,Budget\n~/fair,fair,Book fair,2090-05-04,print,12\n",
            [1, 0], &["Budget"],
            json!([{ "code": "fair", "title": "Book fair", "expiresAt": "2090-05-04T00:00:00Z", "tags": ["print", "sheet"] }]), &[]),
        sample("mailing", "Name,Address,Postal code,URL\nAda,12/3 Mill Lane,1010,~/survey\n", [1, 0], &["Address", "Postal code"],
            json!([{ "url": "~/survey", "title": null }]), &[]),
        Sample { name: "latin1", file: LATIN1_CSV, counts: [0, 1], messages: &["not UTF-8"], links: json!([]), responses: &[] },
        sample("shlink-api", r#"{"shortUrls": {"data": [
            {"shortCode": "past", "longUrl": "~/1", "meta": {"validSince": null, "validUntil": "2023-01-01T00:00:00+00:00", "maxVisits": null},
             "forwardQuery": false, "crawlable": false, "visitsSummary": {"total": 8, "nonBots": 6, "bots": 2}, "hasRedirectRules": false},
            {"shortCode": "spent", "longUrl": "~/2", "meta": {"maxVisits": 8}, "forwardQuery": true, "visitsSummary": {"total": 8}},
            {"shortCode": "soon", "longUrl": "~/3", "meta": {"validSince": "2090-01-01T00:00:00+00:00"}, "visitsSummary": {"total": 8}},
            {"shortCode": "ruled", "longUrl": "~/4", "hasRedirectRules": true}
            ], "pagination": {"currentPage": 1, "pagesCount": 1, "totalItems": 4}}}"#,
            [4, 0], &["crawlable", "visitsSummary.nonBots", "cannot be carried over"],
            json!([{ "clicks": 8, "bots": 2, "forwardQuery": null }, { "clicks": 8, "forwardQuery": true }, { "clicks": 8 }, { "disabled": true }]),
            &[("/past", "410"), ("/spent", "410"), ("/soon", "404"), ("/ruled", "410")]),
        sample("shlink-csv", with_long_text("createdAt,domain,shortCode,shortUrl,longUrl,title,tags,visits\n\
            2023-05-06T07:08:09+00:00,l.example.net,r&d,https://l.example.net/r&d,~/lab,LONG,,1\n\
            2023-05-06T07:08:09+00:00,l.example.net,g++,https://l.example.net/g++,~/gcc,,,2\n"),
            [2, 0], &["title is cut", "no expiry, limits", "l.example.net is not a registered domain"],
            json!([{ "code": "r&d", "title": "語".repeat(341) }, { "code": "g++" }]),
            &[("/r&d?a=1", "~/lab?a=1"), ("/g++", "~/gcc"), ("/g%2B%2B", "~/gcc"), ("/g+++", "200")]),
        sample("dub", "Short link,Destination URL,Clicks,Created at\nhttps://d.example.net/shoes,~/shoes,4,2024-02-03T04:05:06.000Z\n\
            https://d.example.net,~/,9,2024-02-03T04:05:06.000Z\nhttps://dub.link/hats,~/hats,0,2024-02-03T04:05:06.000Z\n",
            [2, 1], &["rootUrl"], json!([{ "code": "shoes" }, { "code": "hats", "domain": null }]), &[("/Shoes?a=1", "~/shoes?a=1")]),
        sample("kutt", with_long_text(r#"{"total": 2050, "limit": 1, "skip": 0, "data": [{"address": "kx", "target": "~/k",
            "banned": false, "password": false, "description": "LONG", "expire_in": null, "visit_count": 2, "domain": null}]}"#),
            [1, 0], &["only 1 of 2,050", "title is cut"], json!([{ "code": "kx", "clicks": 2 }]), &[]),
        sample("sink", r#"{"version": "1.0", "count": 3, "list_complete": true, "links": [
            {"slug": "over", "url": "~/over", "createdAt": 1600000000, "expiration": 1650000000},
            {"slug": "locked", "url": "~/locked", "password": "sink-pwd:v1:5000:YQ:Yg:Yw"},
            {"slug": "store", "url": "~/store", "geo": {"FR": "~/fr"}, "apple": "~/apple", "redirectWithQuery": true}]}"#,
            [3, 0], &["lacks the link"],
            json!([{ "code": "over" }, { "disabled": true, "hasPassword": null }, { "forwardQuery": true,
                "rules": [{ "systems": ["ios"], "url": "~/apple" }, { "countries": ["FR"], "url": "~/fr" }] }]),
            &[("/over", "410"), ("/locked", "410")]),
        sample("chhoto", r#"[{"shortlink": "brief", "longlink": "~/brief", "hits": 1, "expiry_time": 1650000000},
            {"shortlink": "lasting", "longlink": "~/lasting", "hits": 0, "expiry_time": 0}]"#,
            [2, 0], &[], json!([{ "clicks": 1 }, { "expiresAt": null }]), &[("/brief", "410"), ("/lasting", "~/lasting")]),
        sample("bitly", r#"{"links": [{"id": "bit.ly/9x", "link": "https://bit.ly/9x", "custom_bitlinks": [], "long_url": "~/x"},
            {"id": "bit.ly/9y", "link": "https://bit.ly/9y", "custom_bitlinks": ["https://bit.ly/gala"], "long_url": "~/y"}],
            "pagination": {"next": "", "size": 50}}"#,
            [3, 0], &[], json!([{ "code": "9x" }, { "code": "gala", "url": "~/y" }, { "code": "9y" }]), &[]),
        sample("yourls-sql", "-- MySQL dump\n/*!40101 SET NAMES utf8mb4 */;\nINSERT INTO `yourls_log` (`shorturl`, `referrer`) VALUES ('s1','a;b');\n\
            CREATE TABLE `yourls_url` (\n`keyword` varchar(100) NOT NULL DEFAULT '',\n`url` text,\n`title` text,\n`ip` text,\n\
            `clicks` int(10),\nPRIMARY KEY (`keyword`)\n);\n\
            INSERT INTO `yourls_url` VALUES ('s1','~/1','It\\'s (a), ''b'';','::1',7),(0x7332,'~/2',NULL,'::1',0),('s3','none',NULL,'::1',0);\n",
            [2, 1], &["yourls_log", "scheme"],
            json!([{ "code": "s1", "title": "It's (a), 'b';", "clicks": 7 }, { "code": "s2", "title": null }]), &[]),
        sample("yourls-api", r#"{"links":{"link_1":{"shorturl":"https://y.example.net/a1","url":"~/1","clicks":"6"},"link_2":{"shorturl":"https://y.example.net/a2","url":"~/2"}},"stats":{"total_links":"3"},"statusCode":"200"}"#,
            [2, 0], &["only 2 of 3"], json!([{ "code": "a1", "clicks": 6 }, { "code": "a2" }]), &[]),
        sample("phpmyadmin", r#"[
            {"type":"header","version":"5.2.2","comment":"Export to JSON plugin for PHPMyAdmin"},
            {"type":"database","name":"short"},
            {"type":"table","name":"yourls_options","database":"short","data":[{"option_name":"version"}]}
            ,{"type":"table","name":"yourls_url","database":"short","data":[{"keyword":"p1","url":"~/1","clicks":"2"},{"keyword":"p2","url":"~/2"}]}
            ]"#,
            [2, 0], &["yourls_options"], json!([{ "code": "p1", "clicks": 2 }, { "code": "p2" }]), &[]),
        sample("golink", "{\"Short\":\"docs\",\"Long\":\"~/docs\",\"Created\":\"2023-01-01T00:00:00Z\",\"Owner\":\"kim@example.org\"}\n\
            {\"Short\":\"who\",\"Long\":\"~/?q={{.Path}}\",\"Created\":\"2023-01-01T00:00:00Z\"}\n",
            [1, 1], &["template"], json!([{ "code": "docs", "owner": "kim@example.org" }]), &[("/Docs/a?b=1", "~/docs/a?b=1")]),
        sample("wordpress", "source,target,regex,code,type,hits,title,status\n/post,~/article,0,308,url,3,,active\n^/t/([0-9]+),~/$1,1,301,url,0,,active\n/off,~/off,0,301,url,0,,disabled\n",
            [1, 1], &["needs a redirect map", "hits", "line 4 is not imported"], json!([{ "code": "post", "status": 308 }]), &[]),
        sample("status-code", "from,to,code\n/one,~/1,308\n/two?id=2,~/2,301\n",
            [1, 1], &["needs a redirect map"], json!([{ "code": "one", "status": 308 }]), &[]),
        sample("headerless", "/three,~/3\n/four,/relative\n", [1, 1], &["relative target"], json!([{ "code": "three", "status": 301 }]), &[]),
        sample("apache", "Redirect 301 /manual ~/manual\nRedirect gone /offer\n",
            [1, 1], &["needs a redirect map"], json!([{ "code": "manual", "status": 301 }]), &[("/manual/a?b=1", "~/manual/a?b=1")]),
        sample("nginx", "server {\n  location = /help {\n    return 302 ~/help;\n  }\n  location / {\n    proxy_pass http://app;\n  }\n}\n",
            [1, 0], &[], json!([{ "code": "help", "url": "~/help" }]), &[]),
        sample("haproxy", "h.example.net/shop ~/shop\n^/n/([0-9]+) ~/\\1\n", [1, 1], &[], json!([{ "code": "shop" }]), &[]),
        sample("vercel", r#"{"redirects": [{"source": "/learn", "destination": "~/learn"}, {"source": "/u/:id", "destination": "~/:id"}]}"#,
            [1, 1], &["needs a redirect map"], json!([{ "code": "learn", "status": 308, "forwardQuery": true }]), &[]),
    ]
}

#[test]
fn samples_are_imported_by_command() {
    let node = Node::start();
    let workspace = Workspace::for_node(&Backend::Sqlite, &node);
    for sample in list_samples() {
        let ([created, rejected], flags) = (sample.counts, format!("--tag {}", sample.name));
        let result = workspace.run_import(sample.build_file(), &flags);
        let is_complete = rejected == 0 && !result.stderr.contains("has only");
        let expected = ([created, 0, 0, rejected], if is_complete { 0 } else { 6 });
        assert_eq!(
            (result.counts, result.exit_code),
            expected,
            "{}: {result:?}",
            sample.name
        );
        sample.assert_result(&node, &result.stderr);
    }
}

on_both_backends!(samples_are_imported_by_api_and_their_rejects_stay_rejected);

fn samples_are_imported_by_api_and_their_rejects_stay_rejected(backend: &Backend) {
    let node = backend.start_node();
    for sample in list_samples() {
        let (name, [created, rejected]) = (sample.name, sample.counts);
        let post_file = |file: &[u8]| {
            let path = format!("/api/v1/import?tag={name}");
            let report = node
                .api_client()
                .send_request("POST", &path, Some(file))
                .unwrap()
                .json();
            (
                json!([report["created"], report["existing"], report["rejected"]]),
                report,
            )
        };
        let (counts, report) = post_file(&sample.build_file());
        assert_eq!(counts, json!([created, 0, rejected]), "{name}: {report}");
        assert_eq!(
            report["partial"],
            ["kutt", "yourls-api"].contains(&name),
            "{name}"
        );
        sample.assert_result(&node, &report.to_string());
        let (counts, second_report) = post_file(&sample.build_file());
        assert_eq!(
            counts,
            json!([0, created, rejected]),
            "{name}: {second_report}"
        );
        if let Some(rejects) = report["rejects"].as_str() {
            let (_, report) = post_file(rejects.as_bytes());
            assert_eq!(
                json!([report["created"], report["rejected"]]),
                json!([0, rejected]),
                "{name}: {rejects}"
            );
        }
    }
}
