//! Schema migrations. They are numbered from 1 and run under a lock.

use super::connection::Param;
use super::{DbConnection, Error, QueryTimeout, Result, Store};

const MIGRATION_LOCK_ID: i64 = i64::from_be_bytes(*b"carom:mi");

impl Store {
    /// Prepares the database for this process. It synchronizes the clock first, so that nothing is
    /// stored or pruned by a skewed system clock.
    pub fn migrate(&self) -> Result<()> {
        self.synchronize_clock()?;
        // Check without the lock first, since most starts have no pending migration.
        if self
            .read(QueryTimeout::Interactive, |db| db.list_pending_migrations())?
            .is_empty()
        {
            return Ok(());
        }
        self.write(QueryTimeout::Maintenance, |db| {
            db.execute(db.dialect().lock, &[Param::Int(MIGRATION_LOCK_ID)])?;
            for (version, sql) in db.list_pending_migrations()? {
                db.execute_batch(sql)?;
                db.execute(
                    "INSERT INTO carom.migrations VALUES ($1)",
                    &[Param::Int(version)],
                )?;
                if version == 1 {
                    db.initialize_installation()?;
                    db.initialize_change_log()?;
                }
            }
            Ok(())
        })
    }

    /// Like [`Self::migrate`], but fails on an uninitialized database. For CLI commands, which
    /// would otherwise silently act on the wrong database.
    pub fn migrate_existing(&self) -> Result<()> {
        self.check_initialized()?;
        self.migrate()
    }

    pub fn check_initialized(&self) -> Result<()> {
        match self.read(QueryTimeout::Interactive, |db| db.get_schema_version())? {
            0 => Err(Error::Unusable(format!(
                "{} holds no carom installation",
                self.location()
            ))),
            _ => Ok(()),
        }
    }
}

impl DbConnection<'_> {
    pub fn get_schema_version(&mut self) -> Result<i64> {
        match self.query_optional(self.dialect().has_schema, &[], |_| Ok(()))? {
            Some(()) => self.query_one("SELECT max(version) FROM carom.migrations", &[], |row| {
                row.get_int(0)
            }),
            None => Ok(0),
        }
    }

    fn list_pending_migrations(&mut self) -> Result<Vec<(i64, &'static str)>> {
        let (migrations, version) = (self.dialect().migrations, self.get_schema_version()?);
        if version > migrations.len() as i64 {
            return Err(Error::Unusable(format!(
                "the database has schema version {version}, and this carom knows only {}: \
                 run a newer carom",
                migrations.len()
            )));
        }
        Ok((1..)
            .zip(migrations.iter().copied())
            .filter(|&(number, _)| number > version)
            .collect())
    }
}
