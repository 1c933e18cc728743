//! The lab, as tests use it.
#![cfg(all(test, unix))]

mod cluster;
mod processes;
