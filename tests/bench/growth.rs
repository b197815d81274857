//! Whether time and stored bytes grow faster than the work.

use std::time::Instant;

use anyhow::Result;

use crate::{
    Bench, heading, ms_since,
    product::{Layout, Product},
};

pub async fn run(bench: &Bench) -> Result<()> {
    heading(&[
        "Work",
        "Size",
        "ms",
        "ms each",
        "CPU ms each",
        "Stored bytes each",
    ]);
    for (name, key, sizes) in [
        ("Fan-out", "fan", &[4, 100, 1000][..]),
        ("Background tasks", "background=1 fan", &[4, 100, 1000]),
        ("Steps", "steps", &[10, 100, 1000]),
        ("Turns of a session", "", &[10, 100, 1000]),
        ("A result, in KB", "steps=1 bytes", &[1, 1000]),
    ] {
        let product = Product::start(bench, Layout::default()).await?;
        product.client.load("fan=4", 1, 0.1).await?;
        for size in sizes {
            let input = format!(
                "{key}={}",
                if key.ends_with("bytes") {
                    size * 1000
                } else {
                    *size
                }
            );
            let turns = if key.is_empty() { *size } else { 1 };
            let repeats = (200 / size).max(2);
            let stored = product.stored_bytes().await?;
            let cpu = product.cpu_ms();
            let began = Instant::now();
            for repeat in 0..repeats {
                let session = if key.is_empty() {
                    format!("s{size}-{repeat}")
                } else {
                    String::new()
                };
                for _ in 0..turns {
                    product.client.finish(&input, &session).await?;
                }
            }
            let ms = ms_since(began);
            let cpu = product.cpu_ms() - cpu;
            let units = f64::from(size * repeats);
            let stored = product.stored_bytes().await? - stored;
            println!(
                "| {name} | {size} | {:.1} | {:.2} | {:.2} | {:.0} |",
                ms / f64::from(repeats),
                ms / units,
                cpu / units,
                stored / units
            );
        }
        product.stop().await?;
    }
    Ok(())
}
