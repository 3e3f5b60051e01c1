//! Lists sorted and filtered by click totals, and the totals of many links, compared with a model.

use std::cmp::Reverse;

use carom::clicks::record_imported_clicks;
use carom::model::ClickTotals;
use carom::store::QueryTimeout;
use serde_json::json;

use crate::support::analytics::{find_link_ids, open_store};
use crate::support::helpers::*;
use crate::support::{Backend, HttpClient, create_client};

on_both_backends!(sorted_and_filtered_pages_match_model);

/// More than the links that are read without a scan of the totals.
const LINK_COUNT: usize = 6_000;

/// The links with the most clicks are those that the search `q=low` rejects. People clicked only
/// the oldest links.
fn get_totals(index: usize) -> ClickTotals {
    let clicks = if index.is_multiple_of(7) {
        0
    } else {
        1 + index as u64 / 3
    };
    ClickTotals {
        clicks,
        bots: if index < 3_500 && !index.is_multiple_of(5) {
            0
        } else {
            clicks
        },
        last_click_at: 1_000_000 + (index * 7919 % 1_000) as i64,
    }
}

fn list_all_codes(client: &HttpClient, query: &str) -> Vec<usize> {
    let (mut codes, mut cursor) = (Vec::new(), String::new());
    for limit in [7].into_iter().chain(std::iter::repeat(1_000)) {
        let path = format!("/api/v1/urls?{query}&limit={limit}&cursor={cursor}");
        let page = client.get(&path).expect_status(200).json();
        let links = page["urls"].as_array().unwrap().iter();
        codes.extend(links.map(|link| get_code(link).parse::<usize>().unwrap()));
        match page["nextCursor"].as_str() {
            Some(next_cursor) => cursor = next_cursor.to_owned(),
            None => break,
        }
    }
    codes
}

fn sorted_and_filtered_pages_match_model(backend: &Backend) {
    let node = backend.start_node();
    let (api, store) = (node.api_client(), open_store(backend, &node));
    create_batch(&node, (0..LINK_COUNT).map(|index| {
        let url = make_target(if index < 2_100 { "low" } else { "high" });
        let tags = [(2, "even"), (100, "rare")].into_iter().filter(|tag| index.is_multiple_of(tag.0));
        json!({ "alias": index.to_string(), "url": url, "tags": Vec::from_iter(tags.map(|tag| tag.1)) })
    }));
    let ids = find_link_ids(&store, LINK_COUNT);
    let imported = Vec::from_iter(ids.iter().copied().zip((0..).map(get_totals)));
    store
        .write(QueryTimeout::Background, |db| {
            record_imported_clicks(db, &imported)
        })
        .unwrap();
    // These edits must show at once, although their clicks are reassigned in the background.
    api.patch("/api/v1/urls/5999", &json!({ "tags": ["even"] }))
        .expect_status(200);
    api.delete("/api/v1/urls/5998").expect_status(204);
    let is_even: fn(usize) -> bool = |index| index.is_multiple_of(2) || index == 5_999;
    let is_clicked: fn(usize) -> bool = |index| get_totals(index).clicks > get_totals(index).bots;
    let even_links = (0..LINK_COUNT).filter(|&index| is_even(index) && index != 5_998);
    let stats = api.get("/api/v1/stats?tag=even").json();
    assert_eq!(stats["links"], even_links.clone().count());
    assert_eq!(
        stats["clicks"],
        even_links
            .map(|index| get_totals(index).clicks)
            .sum::<u64>()
    );

    let newest_first = list_all_codes(&api, "sort=createdAt");
    let cases: [(_, _, &dyn Fn(usize) -> bool); 8] = [
        ("clicks", "tag=even", &is_even),
        ("clicks", "q=low", &|index| index < 2_100),
        ("clicks", "tag=rare&clicked=false", &|index| {
            index.is_multiple_of(100) && !is_clicked(index)
        }),
        ("lastClickAt", "clicked=true", &is_clicked),
        ("lastClickAt", "owner=admin&prefix=5", &|index| {
            index.to_string().starts_with('5')
        }),
        ("createdAt", "clicked=true", &is_clicked),
        ("createdAt", "tag=even&clicked=false", &|index| {
            is_even(index) && !is_clicked(index)
        }),
        ("clicks", "state=disabled", &|_| false),
    ];
    for (sort, filter, is_match) in cases {
        let mut expected = Vec::from_iter(
            newest_first
                .iter()
                .copied()
                .filter(|&index| is_match(index)),
        );
        expected.sort_by_key(|&index| {
            Reverse(match (sort, get_totals(index)) {
                ("createdAt", _) | (_, ClickTotals { clicks: 0, .. }) => None,
                ("clicks", totals) => Some((totals.clicks as i64, ids[index])),
                (_, totals) => Some((totals.last_click_at, ids[index])),
            })
        });
        assert!(
            list_all_codes(&api, &format!("sort={sort}&{filter}")) == expected,
            "{sort} {filter}"
        );
    }

    let other_owner = create_client(&node, "other", "read");
    for query in ["sort=clicks", "clicked=true", "sort=lastClickAt&tag=even"] {
        assert_eq!(list_all_codes(&other_owner, query), [0; 0]);
    }
    assert_eq!(
        other_owner.get("/api/v1/stats?tag=even").json()["clicks"],
        0
    );
    let page = api.get("/api/v1/urls?sort=clicks").json();
    let foreign_cursor = format!(
        "sort=lastClickAt&cursor={}",
        page["nextCursor"].as_str().unwrap()
    );
    for (query, field) in [
        ("sort=title", "sort"),
        ("clicked=1", "clicked"),
        (&foreign_cursor, "cursor"),
    ] {
        assert_problem(api.get(&format!("/api/v1/urls?{query}")), 400, Some(field));
    }
}
