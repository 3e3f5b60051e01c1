//! Totals pages and time series segments: any input that decodes also round-trips through encoding.
#![no_main]

use carom::clicks::timeseries::segment::{
    DimensionValue, SegmentReader, SegmentWriter, ValueInterner,
};
use carom::clicks::timeseries::{Bucket, ClickCount, SeriesId, Slot};
use carom::clicks::totals_page::TotalsPage;

type DecodedBucket<'a> = (SeriesId, Slot, ClickCount, Vec<(DimensionValue<'a>, i64)>);

fn decode_buckets(segment: &[u8]) -> Option<Vec<DecodedBucket<'_>>> {
    let (reader, mut buckets) = (SegmentReader::new(segment).ok()?, Vec::new());
    for series in reader.decode_series().ok()? {
        let decode_bucket = |bucket: Bucket| {
            let named_values = bucket
                .values
                .iter()
                .map(|&(value, clicks)| (reader.names[value as usize], clicks));
            buckets.push((
                series.series_id,
                bucket.slot,
                bucket.count,
                named_values.collect(),
            ));
        };
        series
            .for_each_bucket(&mut Vec::new(), decode_bucket)
            .ok()?;
    }
    Some(buckets)
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    if let Ok(page) = TotalsPage::decode(bytes) {
        let round_tripped = TotalsPage::decode(&page.encode()).unwrap();
        assert!(
            round_tripped
                .iter_clicked_links(7)
                .eq(page.iter_clicked_links(7))
        );
        assert!(
            (0..128).all(|link| round_tripped.get_rollup_set(link) == page.get_rollup_set(link))
        );
    }
    let decoded_buckets = decode_buckets(bytes).unwrap_or_default();
    let (mut writer, mut values) = (SegmentWriter::default(), ValueInterner::default());
    for &(series_id, slot, count, ref named_values) in &decoded_buckets {
        let indexed_values: Vec<_> = named_values
            .iter()
            .map(|&(name, clicks)| (values.intern_value(name), clicks))
            .collect();
        let bucket = Bucket {
            slot,
            count,
            values: &indexed_values,
        };
        writer.add_series(&values, series_id, [bucket].into_iter());
    }
    let round_tripped = writer.finish(&values);
    assert_eq!(
        round_tripped
            .as_ref()
            .map_or(Vec::new(), |segment| decode_buckets(&segment.data).unwrap()),
        decoded_buckets
    );
});
