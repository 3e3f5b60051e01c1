//! Bulk loading with the binary format of `COPY`.

use std::pin::pin;

use postgres::types::{ToSql, Type};
use tokio_postgres::Client;
use tokio_postgres::binary_copy::BinaryCopyInWriter;

use crate::store::connection::Param;

pub async fn copy_rows(
    client: &Client,
    table_and_columns: &str,
    columns: &[Param<'_>],
) -> Result<(), postgres::Error> {
    let types = columns.iter().map(|column| match column {
        Param::Int(_) | Param::Ints(_) => Type::INT8,
        Param::Text(_) | Param::Texts(_) => Type::TEXT,
        Param::Blob(_) | Param::Blobs(_) => Type::BYTEA,
    });
    let sql = format!("COPY {table_and_columns} FROM STDIN (FORMAT binary)");
    let sink = client.copy_in(&sql).await?;
    let mut writer = pin!(BinaryCopyInWriter::new(sink, &types.collect::<Vec<_>>()));
    for row_index in 0..columns[0].row_count() {
        let row = columns.iter().map(|column| -> &dyn ToSql {
            match column {
                Param::Ints(values) => &values[row_index],
                Param::Texts(values) => &values[row_index],
                Param::Blobs(values) => &values[row_index],
                _ => unreachable!("the columns of a bulk load are arrays"),
            }
        });
        writer.as_mut().write_raw(row).await?;
    }
    writer.finish().await.map(drop)
}
