//! Compiles the contracts with a protobuf compiler written in Rust, so that building needs no
//! `protoc`.

use std::{env, error::Error, fs, path::PathBuf};

const ROOT: &str = "../../proto";

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed={ROOT}");
    let out = PathBuf::from(env::var("OUT_DIR")?);
    let mut compiler = protox::Compiler::new([ROOT])?;
    compiler.include_imports(true).include_source_info(true);
    for (folder, descriptors) in [
        ("retinue/v1", "public.bin"),
        ("retinue/mesh/v1", "mesh.bin"),
    ] {
        let files =
            fs::read_dir(format!("{ROOT}/{folder}"))?.map(|entry| entry.map(|entry| entry.path()));
        let mut files = files.collect::<Result<Vec<_>, _>>()?;
        files.sort();
        compiler.open_files(files)?;
        fs::write(out.join(descriptors), compiler.encode_file_descriptor_set())?;
    }
    let mut config = tonic_prost_build::Config::new();
    config.enable_type_names();
    let with_grpc = env::var_os("CARGO_FEATURE_GRPC").is_some();
    tonic_prost_build::configure()
        .build_client(with_grpc)
        .build_server(with_grpc)
        .codec_path("crate::codec::BoundedCodec")
        .bytes(".retinue.v1.File.data")
        .bytes(".retinue.v1.DownloadFileResponse.data")
        .btree_map(".")
        // Large variants are boxed, since every queue and future that holds their enum would be as
        // large.
        .boxed(".retinue.mesh.v1.AttachRequest.kind.start")
        .boxed(".retinue.mesh.v1.AttachRequest.kind.commit")
        .boxed(".retinue.mesh.v1.AttachResponse.kind.assignment")
        .boxed(".retinue.mesh.v1.AttachResponse.kind.started")
        .boxed(".retinue.mesh.v1.AttachRequest.kind.delta")
        .boxed(".retinue.mesh.v1.AttachRequest.kind.late_result")
        .boxed(".retinue.mesh.v1.FollowResponse.kind.delta")
        .boxed(".retinue.mesh.v1.FollowResponse.kind.settled")
        .boxed(".retinue.mesh.v1.FollowResponse.kind.approval")
        .boxed(".retinue.mesh.v1.StoredTask.unscreened")
        .boxed(".retinue.mesh.v1.Assignment.unscreened")
        .boxed(".retinue.mesh.v1.Commit.unscreened")
        .boxed(".retinue.mesh.v1.Signal.unscreened")
        .boxed(".retinue.mesh.v1.CallResult.sighting")
        .boxed(".retinue.v1.Event.kind.run_done")
        .boxed(".retinue.mesh.v1.StoredTask.if_abandoned")
        .boxed(".retinue.mesh.v1.Commit.if_abandoned")
        .boxed(".retinue.v1.Event.kind.wait_start")
        .boxed(".retinue.mesh.v1.Entry.kind.wait_began")
        .boxed(".retinue.v1.Event.kind.approval_requested")
        .boxed(".retinue.v1.Event.kind.approval_decided")
        .compile_fds_with_config(compiler.file_descriptor_set(), config)?;
    Ok(())
}
