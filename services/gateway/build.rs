//! The console's files are embedded by a macro, which cannot tell Cargo that one was added.

fn main() {
    println!("cargo::rerun-if-changed=console");
}
