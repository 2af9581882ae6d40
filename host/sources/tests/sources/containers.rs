//! Container images: one that `umoci` built and unpacks, and indexes that are written here.

use std::fs;

use anyhow::Result;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::rig::Folder;

/// Three layers, and in `final/` what they leave.
const LAYERS: &str = "
    mkdir -p 1/bin/tools 1/lib/deep 1/lib2 1/was-folder 2/bin 2/lib 2/was-file 3/bin
    mkdir -p final/bin final/lib final/lib2 final/was-file
    for file in bin/kept bin/gone bin/gone2 bin/old bin/back bin/tools/a lib/deep/b lib2/c \
        was-file was-folder/d bin/now-link; do echo 1 $file > 1/$file; done
    for file in bin/old lib/!early was-file/e was-folder; do echo 2 $file > 2/$file; done
    touch 2/bin/.wh.gone 2/bin/.wh.tools 2/bin/.wh.back 2/lib/.wh..wh..opq 3/bin/.wh.back
    ln -s kept 2/bin/now-link
    echo 3 > 3/bin/back
    for n in 1 2 3; do (cd $n; find . ! -type d | LC_ALL=C sort -r | sed '/opq/d' > ../names
        find . -name '*opq' >> ../names; tar -cf ../$n.tar -T ../names); done
    cp 1/bin/kept 1/bin/gone2 2/bin/old 3/bin/back final/bin
    cp 1/lib2/c final/lib2; cp 2/lib/!early final/lib
    cp 2/was-file/e final/was-file; cp 2/was-folder final
    gzip -k 1.tar; xz -1k 2.tar
    mkdir -p layout/blobs/sha256
    echo '{\"imageLayoutVersion\": \"1.0.0\"}' > layout/oci-layout
";

fn layers() -> Result<Folder> {
    let folder = Folder::new()?;
    folder.sh(LAYERS)?;
    Ok(folder)
}

fn digits(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(Sha256::digest(bytes))
}

fn blob_path(descriptor: &Value) -> String {
    let digest = descriptor["digest"].as_str().unwrap();
    format!("layout/blobs/{}", digest.replace(':', "/"))
}

impl Folder {
    /// Stores a blob, and returns its descriptor.
    fn blob(&self, kind: &str, bytes: impl AsRef<[u8]>) -> Result<Value> {
        let descriptor = json!({
            "mediaType": format!("application/vnd.oci.image.{kind}"),
            "digest": format!("sha256:{}", digits(&bytes)),
            "size": bytes.as_ref().len(),
        });
        fs::write(self.path(&blob_path(&descriptor)), bytes)?;
        Ok(descriptor)
    }

    fn configuration(&self, architecture: &str, tars: &[&str]) -> Result<String> {
        let id = |name| Ok(format!("sha256:{}", digits(fs::read(self.path(name))?)));
        let ids = tars.iter().copied().map(id).collect::<Result<Vec<_>>>()?;
        let rootfs = json!({ "type": "layers", "diff_ids": ids });
        Ok(json!({ "os": "linux", "architecture": architecture, "rootfs": rootfs }).to_string())
    }

    /// Stores an image, and returns the descriptors of its manifest, configuration and layers.
    fn image(&self, architecture: &str, blobs: &[&str], tars: &[&str]) -> Result<Vec<Value>> {
        let config = self.blob("config.v1+json", self.configuration(architecture, tars)?)?;
        let layer = |name| self.blob("layer.v1.tar", fs::read(self.path(name))?);
        let layers = blobs
            .iter()
            .copied()
            .map(layer)
            .collect::<Result<Vec<_>>>()?;
        let manifest = json!({ "schemaVersion": 2, "config": config, "layers": layers });
        let manifest = self.blob("manifest.v1+json", manifest.to_string())?;
        Ok([vec![manifest, config], layers].concat())
    }

    fn arm64(&self) -> Result<Vec<Value>> {
        let blobs = ["1.tar.gz", "2.tar.xz", "3.tar"];
        self.image("arm64", &blobs, &["1.tar", "2.tar", "3.tar"])
    }

    fn index(&self, manifests: &[Value]) -> Result<()> {
        let index = json!({ "schemaVersion": 2, "manifests": manifests });
        Ok(fs::write(
            self.path("layout/index.json"),
            index.to_string(),
        )?)
    }

    /// Writes `saved/` as Docker did before 25, with its last layer twice.
    fn docker_save(&self, architecture: &str) -> Result<String> {
        self.sh("rm -rf saved && mkdir saved && cd saved && mkdir a b c d
             cp ../1.tar a/layer.tar; cp ../2.tar b/layer.tar; cp ../3.tar c/layer.tar
             ln -s ../c/layer.tar d/layer.tar")?;
        let config = self.configuration(architecture, &["1.tar", "2.tar", "3.tar", "3.tar"])?;
        let name = format!("{}.json", digits(&config));
        fs::write(self.path("saved").join(&name), config)?;
        let layers = ["a", "b", "c", "d"].map(|id| format!("{id}/layer.tar"));
        let manifest = json!([{ "Config": name, "RepoTags": ["pump:1"], "Layers": layers }]);
        fs::write(self.path("saved/manifest.json"), manifest.to_string())?;
        Ok(format!("saved/{name}"))
    }
}

#[test]
fn an_image_gives_what_umoci_unpacks() -> Result<()> {
    let folder = Folder::new()?;
    folder.sh("rm root/etc/fifo")?;
    for line in [
        "init --layout layout",
        "new --image layout:pump",
        "config --image layout:pump --os linux --architecture arm64",
        "insert --rootless --image layout:pump root /",
        "insert --rootless --image layout:pump --whiteout /usr/bin/program",
        "insert --rootless --image layout:pump --opaque root/usr /etc",
        "unpack --rootless --image layout:pump bundle",
    ] {
        folder.tool("umoci", &format!("umoci {line}"), "")?;
    }
    assert!(!folder.path("bundle/rootfs/usr/bin/program").exists());
    folder.assert_lists("layout", "bundle/rootfs")?;
    Ok(())
}

#[test]
fn what_a_later_layer_removes_or_replaces_is_not_allowed() -> Result<()> {
    let folder = layers()?;
    folder.index(&folder.arm64()?[..1])?;
    folder.sh("tar -cf archive -C layout . && gzip -1 < archive > compressed")?;
    for source in ["layout", "archive", "compressed"] {
        folder.assert_lists(source, "final")?;
    }
    folder.sh("mkdir above && mv layout above && tar -cf archive -C above layout")?;
    let notes = folder.assert_lists("archive", "above")?;
    assert!(notes[0].contains("the image at /layout/"), "{notes:?}");
    Ok(())
}

#[test]
fn arm64_is_chosen_from_an_index_and_must_be_there() -> Result<()> {
    let folder = layers()?;
    let on = |mut descriptor: Value, os, architecture| {
        descriptor["platform"] = json!({ "os": os, "architecture": architecture });
        descriptor
    };
    let absent = json!({ "digest": format!("sha256:{}", digits("")) });
    let mut attestation = absent.clone();
    attestation["annotations"] = json!({ "vnd.docker.reference.type": "attestation-manifest" });
    let mut manifests = vec![
        on(absent.clone(), "linux", "arm"),
        on(absent.clone(), "windows", "arm64"),
        on(absent, "unknown", "unknown"),
        attestation,
        folder.image("amd64", &["1.tar"], &["1.tar"])?.remove(0),
    ];
    folder.index(&manifests)?;
    folder.assert_refuses("layout", "no image for linux/arm64");

    manifests.push(on(folder.arm64()?.remove(0), "linux", "arm64"));
    let index = json!({ "manifests": manifests }).to_string();
    let mut index = folder.blob("index.v1+json", index)?;
    index["annotations"] = json!({ "org.opencontainers.image.ref.name": "pump\n" });
    folder.index(&[index])?;
    let notes = folder.assert_lists("layout", "final")?;
    let ends = [
        "linux/arm",
        "windows/arm64",
        "artifact",
        "artifact",
        "linux/amd64",
        "listed 8 files",
    ];
    assert_eq!(notes.len(), ends.len());
    for (note, end) in notes.iter().zip(ends) {
        let is_right = note.starts_with(r"image pump\n@sha256:") && note.ends_with(end);
        assert!(is_right, "{note}");
    }
    Ok(())
}

#[test]
fn each_blob_must_have_its_digest() -> Result<()> {
    let folder = layers()?;
    for part in 0..5 {
        let parts = folder.arm64()?;
        folder.index(&parts[..1])?;
        // In gzip's header, this changes only the time.
        folder.patch(&blob_path(&parts[part]), 5, b"?")?;
        folder.assert_refuses("layout", parts[part]["digest"].as_str().unwrap());
    }
    folder.index(&folder.image("arm64", &["1.tar"], &["2.tar"])?[..1])?;
    folder.assert_refuses("layout", "does not have the digest");
    folder.index(&folder.image("arm64", &["1.tar", "2.tar"], &["1.tar"])?[..1])?;
    folder.assert_refuses("layout", "number of layers");
    // This ends within the last block of the file, where padding could pass for the rest.
    folder.sh("tar -c -C root usr/bin/program > whole && head -c 169400 whole > cut")?;
    folder.index(&folder.image("arm64", &["cut"], &["cut"])?[..1])?;
    folder.assert_refuses("layout", "cut short");
    Ok(())
}

#[test]
fn no_name_leads_out_of_a_layout() -> Result<()> {
    let folder = layers()?;
    let parts = folder.arm64()?;
    folder.index(&parts[..1])?;
    folder.sh(&format!("ln -sf ../../../3.tar {}", blob_path(&parts[4])))?;
    folder.assert_refuses("layout", "leads out");
    let upwards = format!("sha256:{:/>64}", "../../../3.tar");
    folder.index(&[json!({ "digest": upwards })])?;
    folder.assert_refuses("layout", "is no SHA-256");

    folder.docker_save("arm64")?;
    folder.sh("sed -i 's|a/layer.tar|../1.tar|' saved/manifest.json")?;
    folder.assert_refuses("saved", "leads out");
    folder.docker_save("arm64")?;
    folder.sh("ln -sfn layer.tar saved/d/layer.tar && tar -cf archive -C saved .")?;
    folder.assert_refuses("archive", "loop of links");
    Ok(())
}

#[test]
fn an_index_that_multiplies_or_is_huge_is_refused() -> Result<()> {
    let folder = layers()?;
    let mut descriptor = folder.image("amd64", &[], &[])?.remove(0);
    for _ in 0..12 {
        let index = json!({ "manifests": [descriptor, descriptor] });
        descriptor = folder.blob("index.v1+json", index.to_string())?;
    }
    folder.index(&[descriptor])?;
    folder.assert_refuses("layout", "more than 1024 manifests");
    folder.sh("truncate -s 5M layout/index.json")?;
    folder.assert_refuses("layout", "larger than 4MiB");
    folder.docker_save("arm64")?;
    let manifests = vec![json!({ "Config": "", "Layers": [] }); 1025];
    fs::write(
        folder.path("saved/manifest.json"),
        json!(manifests).to_string(),
    )?;
    folder.assert_refuses("saved", "more than 1024 manifests");
    Ok(())
}

#[test]
fn what_docker_saves_is_read_and_verified() -> Result<()> {
    let folder = layers()?;
    let config = folder.docker_save("arm64")?;
    folder.sh("tar -czf archive -C saved .")?;
    for source in ["saved", "archive"] {
        let notes = folder.assert_lists(source, "final")?;
        assert_eq!(notes, ["image pump:1: listed 8 files"]);
    }
    // Docker 25 writes both indexes, and may leave OCI's empty.
    folder.sh(r#"cp layout/oci-layout saved && echo '{"manifests": null}' > saved/index.json"#)?;
    folder.assert_lists("saved", "final")?;

    let at = folder.find("saved/a/layer.tar", b"1 bin/kept")?;
    folder.patch("saved/a/layer.tar", at, b"?")?;
    folder.assert_refuses("saved", "a/layer.tar: it does not have the digest");
    folder.sh(&format!("echo >> {config}"))?;
    folder.assert_refuses("saved", ".json: it does not have the digest");
    folder.docker_save("amd64")?;
    folder.assert_refuses("saved", "it is for linux/amd64");
    Ok(())
}

#[test]
fn only_an_image_is_taken_for_one() -> Result<()> {
    let folder = Folder::new()?;
    folder.sh(r#"echo '{"name": "a page"}' > root/manifest.json && tar -cf archive -C root ."#)?;
    folder.assert_lists("root", "root")?;
    folder.assert_lists("archive", "root")?;
    folder.sh("echo 'Directory Transport Version: 1.1' > root/version")?;
    folder.assert_refuses("root", "skopeo");
    let id = digits("");
    folder.sh(&format!(
        r#"mkdir -p old/{id} && cp archive old/{id}/layer.tar
           echo '{{"pump": {{"1": "{id}"}}}}' > old/repositories && tar -cf archive -C old ."#
    ))?;
    folder.assert_refuses("archive", "before Docker 1.10");
    Ok(())
}
