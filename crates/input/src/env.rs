//! The variables that choose a cloud's credentials and endpoints.
//!
//! A command that stands in for a pod lends that pod's variables to the clouds' clients. They stay
//! out of the real environment, where a kubeconfig's plug-in would inherit them.

use std::{collections::BTreeMap, sync::OnceLock};

static LENT: OnceLock<BTreeMap<String, String>> = OnceLock::new();

/// Adds variables for the rest of the process. Only the first call counts.
pub fn lend(variables: BTreeMap<String, String>) {
    LENT.get_or_init(|| variables);
}

/// The process's own variable, or else the lent one.
pub fn var(name: &str) -> Option<String> {
    lent(name).or_else(|| std::env::var(name).ok())
}

/// The lent variable, for a library that has looked at the real environment by itself.
pub fn lent(name: &str) -> Option<String> {
    LENT.get()?.get(name).filter(|_| !is_own(name)).cloned()
}

/// Whether the process stands in for a pod, and has this variable itself.
pub fn overrides_pod(name: &str) -> bool {
    LENT.get().is_some() && is_own(name)
}

/// Whether the process's real environment has this variable.
pub fn is_own(name: &str) -> bool {
    std::env::var_os(name).is_some_and(|value| !value.is_empty())
}
