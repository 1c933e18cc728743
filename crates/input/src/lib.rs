//! Reading files and YAML within limits, so that no input can block the process or fill its memory.

pub mod env;
pub mod file;
pub mod yaml;
