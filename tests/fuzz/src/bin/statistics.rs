//! Hit pages and miss tables: any input that decodes also round-trips through encoding, and can be
//! merged.
#![no_main]

use carom::service::statistics::hit_page::HitPage;
use carom::service::statistics::miss_table::MissTable;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(page) = HitPage::decode(bytes) {
        let round_tripped = HitPage::decode(&page.encode()).unwrap();
        assert_eq!(round_tripped, page);
        let merged_ids = Vec::from_iter(round_tripped.merge_page(&page).iter_source_ids());
        assert!(merged_ids.is_sorted_by(|left, right| left < right));
    }
    if let Ok(table) = MissTable::decode(bytes) {
        let mut round_tripped = MissTable::decode(&table.encode()).unwrap();
        assert_eq!(round_tripped, table);
        round_tripped.merge_table(&table);
        round_tripped.trim_to(4);
        assert_eq!(round_tripped.len(), table.len().min(4));
    }
});
