//! Reloads the CA when its files change. If the new files are invalid, the previous CA stays in use.

use std::{sync::Arc, time::Duration};

use arc_swap::ArcSwap;
use sentinel_config::{
    home::HomeDirectory,
    watch::{FileStamp, read_file_stamp},
};

use super::{CaError, CertificateAuthority};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// The current CA of a home directory.
pub struct ReloadingCa {
    home: HomeDirectory,
    current: ArcSwap<CertificateAuthority>,
    /// The file stamps from before the first load, so that a concurrent change is not missed.
    initial_stamps: [FileStamp; 2],
}

impl ReloadingCa {
    /// Loads the CA from `home`, and creates it if it does not exist.
    pub fn open(home: &HomeDirectory) -> Result<Self, CaError> {
        let initial_stamps = read_ca_stamps(home);
        Ok(Self {
            home: home.clone(),
            current: ArcSwap::from_pointee(CertificateAuthority::open(home)?),
            initial_stamps,
        })
    }

    /// Returns the most recently loaded CA.
    pub fn current(&self) -> Arc<CertificateAuthority> {
        self.current.load_full()
    }

    /// Polls the CA's files and reloads them on change, until the future is dropped.
    pub async fn watch_files(&self) {
        let mut loaded_stamps = self.initial_stamps;
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            let stamps = read_ca_stamps(&self.home);
            if stamps != loaded_stamps {
                loaded_stamps = stamps;
                self.reload().await;
            }
        }
    }

    async fn reload(&self) {
        let home = self.home.clone();
        // Reopening blocks on the directory lock, which another process may hold.
        let Ok(reopened) = tokio::task::spawn_blocking(move || CertificateAuthority::reopen(&home)).await else {
            return;
        };
        match reopened {
            Ok(ca) if ca.certificates() == self.current().certificates() => {}
            Ok(ca) => {
                self.current.store(Arc::new(ca));
                let path = self.home.ca_certificate_path();
                tracing::info!(event = "ca_applied", "New connections use the CA that is now in {}.", path.display());
            }
            Err(error) => tracing::error!(event = "ca_refused", "The previous CA stays in use: {error}"),
        }
    }
}

fn read_ca_stamps(home: &HomeDirectory) -> [FileStamp; 2] {
    [read_file_stamp(&home.ca_certificate_path()), read_file_stamp(&home.ca_key_path())]
}
