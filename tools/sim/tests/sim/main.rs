//! The simulator, as its clients see it.

mod metadata;
mod server;
