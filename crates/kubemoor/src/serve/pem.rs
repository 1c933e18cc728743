//! PEM files, which may be rotated while the port is served.

use std::{path::PathBuf, sync::Arc};

use kubemoor_model::{ConfigError, decode_text};
use parking_lot::Mutex;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject};

use crate::config_file;

/// A file's bytes, and the name by which errors call it.
#[derive(PartialEq)]
pub(super) struct Pem {
    pub(super) origin: String,
    pub(super) bytes: Vec<u8>,
}

// The parser's errors can quote the text, which may be a key, so they are left out.
impl Pem {
    pub(super) fn certificates(&self) -> Result<Vec<CertificateDer<'static>>, ConfigError> {
        let text = decode_text(&self.bytes).map_err(|cause| self.error(cause))?;
        match CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>() {
            Ok(found) if found.is_empty() => Err(self.error("has no certificate in PEM")),
            Ok(found) => Ok(found),
            Err(_) => Err(self.error("has a PEM section that is cut short or damaged")),
        }
    }

    pub(super) fn private_key(&self) -> Result<PrivateKeyDer<'static>, ConfigError> {
        let text = decode_text(&self.bytes).map_err(|cause| self.error(cause))?;
        PrivateKeyDer::from_pem_slice(text.as_bytes())
            .map_err(|_| self.error("has no unencrypted private key in PEM"))
    }

    pub(super) fn error(&self, cause: impl ToString) -> ConfigError {
        ConfigError::new(&self.origin, cause.to_string())
    }
}

type Parse<T, const N: usize> = fn(&[Pem; N]) -> Result<T, ConfigError>;

/// What `N` files last held that was usable.
pub(super) struct Reloading<T, const N: usize> {
    files: [PathBuf; N],
    parse: Parse<T, N>,
    /// What was read last, and the last good value.
    state: Mutex<([Pem; N], Arc<T>)>,
}

impl<T, const N: usize> Reloading<T, N> {
    pub(super) fn new(files: [PathBuf; N], parse: Parse<T, N>) -> Result<Self, ConfigError> {
        let read = read(&files)?;
        let value = Arc::new(parse(&read)?);
        Ok(Self {
            files,
            parse,
            state: Mutex::new((read, value)),
        })
    }

    /// Callers are few, so each one looks for rotated files.
    pub(super) fn current(&self) -> Arc<T> {
        let (last_read, value) = &mut *self.state.lock();
        if let Ok(read) = read(&self.files)
            && read != *last_read
        {
            match (self.parse)(&read) {
                Ok(rotated) => *value = Arc::new(rotated),
                Err(error) => tracing::warn!("keeping the old certificates: {error}"),
            }
            *last_read = read;
        }
        Arc::clone(value)
    }
}

fn read<const N: usize>(files: &[PathBuf; N]) -> Result<[Pem; N], ConfigError> {
    let mut read = files.each_ref().map(|file| Pem {
        origin: file.display().to_string(),
        bytes: Vec::new(),
    });
    for (pem, file) in read.iter_mut().zip(files) {
        pem.bytes = config_file::read(file)?;
    }
    Ok(read)
}
