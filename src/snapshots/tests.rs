use std::process::Command;
use std::sync::Arc;

use capstan_api::{Key, SignedDuration, Timestamp};
use capstan_runtime::LeaseFence;
use capstan_workload::etcd::SnapshotSource;
use futures::stream;
use http::StatusCode;
use k8s_openapi::api::core::v1::Secret;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use rand::RngExt;
use serde_json::json;

use crate::{Bucket, EncryptionKeys, Failure, Reason, SnapshotName};

const KEY: &str = "0123456789abcdef0123456789abcdef";
const OTHER_KEY: &str = "fedcba9876543210fedcba9876543210";

fn secret(entries: &[(&str, &str)]) -> Secret {
    let data = entries
        .iter()
        .map(|(name, value)| (name.to_string(), k8s_openapi::ByteString(value.as_bytes().into())));
    Secret {
        data: Some(data.collect()),
        ..serde_json::from_value(json!({"metadata": {"name": "s"}})).unwrap()
    }
}

fn bucket() -> Bucket {
    Bucket {
        objects: Arc::new(InMemory::new()),
        cluster: Key::new("ns", "demo"),
        keys: EncryptionKeys::read(&secret(&[("key", KEY)])).unwrap(),
        folder: "ns/demo".into(),
        s3: None,
    }
}

fn name(cluster_id: &str, hours: i64) -> SnapshotName {
    SnapshotName::new(
        cluster_id,
        "2027-01-01T00:00:00Z".parse::<Timestamp>().unwrap() + SignedDuration::from_hours(hours),
    )
}

async fn upload(bucket: &Bucket, name: SnapshotName, content: &[u8]) -> Result<(), Failure> {
    let chunks = stream::iter(content.chunks(32 << 10).map(|chunk| Ok(chunk.to_vec())));
    let secrets = vec![secret(&[("tls.key", "the key of the CA")])];
    bucket
        .upload(name, SnapshotSource::default(), chunks, secrets, &LeaseFence::always_open())
        .await
        .map(drop)
}

async fn download(bucket: &Bucket, name: SnapshotName) -> Result<Vec<u8>, String> {
    let (manifest, mut file) = (bucket.manifest(name).await.map_err(|it| it.message)?, Vec::new());
    bucket.download(&manifest, &mut file).await.map_err(|error| error.to_string())?;
    Ok(file)
}

async fn stored(bucket: &Bucket, path: &object_store::path::Path) -> Vec<u8> {
    bucket.objects.get(path).await.unwrap().bytes().await.unwrap().into()
}

#[tokio::test]
async fn a_snapshot_of_several_parts_comes_back_whole_and_openssl_and_gzip_can_read_it() {
    let (bucket, name, mut content) = (bucket(), name("a", 0), vec![0_u8; 11 << 20]);
    rand::rng().fill(&mut content[..]);
    upload(&bucket, name, &content).await.unwrap();
    assert!(download(&bucket, name).await.unwrap() == content);

    let manifest = bucket.manifest(name).await.unwrap();
    assert_eq!(manifest.secrets(), [secret(&[("tls.key", "the key of the CA")])]);
    let text = String::from_utf8(stored(&bucket, &bucket.manifest_path(name)).await).unwrap();
    assert!(!text.contains("tls.key") && !text.contains(manifest.data_key()), "{text}");

    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, stored(&bucket, &bucket.data_path(name)).await).unwrap();
    let script =
        r#"openssl enc -d -aes-256-ctr -K "$0" -iv 00000000000000000000000000000000 -in "$1" | gzip -d"#;
    let read =
        Command::new("sh").args(["-c", script, manifest.data_key()]).arg(file.path()).output().unwrap();
    assert!(read.status.success() && read.stdout == content);
}

#[tokio::test]
async fn a_snapshot_in_the_first_format_still_opens() {
    let (bucket, name) = (bucket(), name("a", 0));
    let fixture: serde_json::Value = serde_json::from_str(include_str!("format-1.json")).unwrap();
    let data = data_encoding::BASE64.decode(fixture["data"].as_str().unwrap().as_bytes()).unwrap();
    let manifest = fixture["manifest"].as_str().unwrap().to_owned();
    bucket.objects.put(&"ns/demo/20270101-000000-ca978112.db.gz.enc".into(), data.into()).await.unwrap();
    bucket.objects.put(&"ns/demo/20270101-000000-ca978112.json".into(), manifest.into()).await.unwrap();
    assert_eq!(bucket.names().await.unwrap(), [name]);
    assert_eq!(download(&bucket, name).await.unwrap(), b"the database");
}

#[tokio::test]
async fn a_truncated_corrupted_or_foreign_snapshot_is_refused_with_its_cause() {
    let (bucket, own) = (bucket(), name("a", 0));
    upload(&bucket, own, &[7; 100_000]).await.unwrap();
    let (data_path, manifest_path) = (bucket.data_path(own), bucket.manifest_path(own));
    let (data, manifest) = (stored(&bucket, &data_path).await, stored(&bucket, &manifest_path).await);
    let mut flipped = data.clone();
    flipped[data.len() / 2] ^= 1;
    let edited = String::from_utf8(manifest.clone()).unwrap().replace(r#""revision":0"#, r#""revision":1"#);

    let other = Bucket { cluster: Key::new("ns", "other"), ..self::bucket() };
    upload(&other, own, b"another cluster").await.unwrap();
    for (path, content, expected) in [
        (&data_path, data[..data.len() - 1].to_vec(), "is corrupted: it has"),
        (&data_path, flipped, "does not match its hash"),
        (&manifest_path, manifest[..50].to_vec(), "has a damaged manifest"),
        (&manifest_path, edited.into_bytes(), "its manifest has been changed"),
        (&manifest_path, stored(&other, &manifest_path).await, "of Cluster ns/other"),
    ] {
        let original = stored(&bucket, path).await;
        bucket.objects.put(path, content.into()).await.unwrap();
        let refusal = download(&bucket, own).await.unwrap_err();
        assert!(refusal.contains(expected), "{refusal}");
        bucket.objects.put(path, original.into()).await.unwrap();
    }
    bucket.objects.delete(&data_path).await.unwrap();
    assert!(download(&bucket, own).await.unwrap_err().ends_with("has lost its data"));
    assert!(download(&bucket, name("a", 1)).await.unwrap_err().ends_with("does not exist"));
}

#[tokio::test]
async fn a_former_key_still_reads_and_the_way_a_key_was_saved_changes_nothing() {
    let (mut bucket, name) = (bucket(), name("a", 0));
    upload(&bucket, name, b"data").await.unwrap();
    let saved = format!("\u{feff}{KEY}\r\n");
    for (entries, opens) in [
        (&[("key", saved.as_str())][..], true),
        (&[("key", OTHER_KEY), ("2026", KEY)], true),
        (&[("key", OTHER_KEY)], false),
    ] {
        bucket.keys = EncryptionKeys::read(&secret(entries)).unwrap();
        let refusal = download(&bucket, name).await.err();
        assert_eq!(refusal.map(|it| it.contains("encrypted with another key")), (!opens).then_some(true));
    }
    let refusal = EncryptionKeys::read(&secret(&[("key", "hunter2")])).err().unwrap().message;
    assert!(refusal.contains("at least 32") && !refusal.contains("hunter2"));
}

#[tokio::test]
async fn a_snapshot_that_breaks_off_or_whose_writer_has_lost_its_lease_never_counts() {
    let bucket = bucket();
    let broken = stream::iter([Ok(vec![1; 1000]), Err(anyhow::anyhow!("the snapshot broke off"))]);
    let failure = bucket
        .upload(name("a", 0), SnapshotSource::default(), broken, vec![], &LeaseFence::always_open())
        .await;
    assert_eq!(failure.unwrap_err().reason, Reason::EtcdFailed);
    let whole = stream::iter([Ok(vec![1; 1000])]);
    bucket
        .upload(name("a", 1), SnapshotSource::default(), whole, vec![], &LeaseFence::default())
        .await
        .unwrap_err();
    assert_eq!(bucket.names().await.unwrap(), []);
}

#[tokio::test]
async fn pruning_spares_the_newest_three_and_all_of_an_earlier_cluster_of_the_same_name() {
    let (bucket, retention, fence) = (bucket(), SignedDuration::from_hours(50), LeaseFence::always_open());
    let earlier = [0, 1, 2, 3].map(|hours| name("earlier", hours));
    for name in earlier.into_iter().chain([10, 20, 30, 40, 50, 60, 70].map(|hours| name("a", hours))) {
        upload(&bucket, name, b"data").await.unwrap();
    }
    for abandoned in [15, 65] {
        bucket.objects.put(&bucket.data_path(name("a", abandoned)), "part".into()).await.unwrap();
    }
    let remaining = async || {
        let listing = bucket.list().await.unwrap();
        assert!(earlier.iter().all(|it| listing.manifests.contains(it) && listing.data.contains(it)));
        let hours = |it: &SnapshotName| it.taken_at.duration_since(name("a", 0).taken_at).as_hours();
        Vec::from_iter(listing.data.iter().map(hours).skip(earlier.len()))
    };
    bucket.prune(name("a", 70), retention, &LeaseFence::default()).await.unwrap();
    assert_eq!(remaining().await.len(), 9);
    bucket.prune(name("a", 70), retention, &fence).await.unwrap();
    assert_eq!(remaining().await, [20, 30, 40, 50, 60, 65, 70]);

    // A snapshot whose data is gone is not one of the three.
    bucket.objects.delete(&bucket.data_path(name("a", 70))).await.unwrap();
    upload(&bucket, name("a", 1000), b"data").await.unwrap();
    bucket.prune(name("a", 1000), retention, &fence).await.unwrap();
    assert_eq!(remaining().await, [50, 60, 1000]);
}

#[tokio::test]
async fn a_store_that_fails_is_reported_by_its_code_and_nothing_else_of_its_reply() {
    let error = |code: &str| format!("<Error><Code>{code}</Code><Message>internal secret</Message></Error>");
    for (status, body, reason, message) in [
        (
            507,
            error("XMinioStorageFull"),
            Reason::StoreFull,
            "The store is full: it answers 507 XMinioStorageFull",
        ),
        (403, error("QuotaExceeded"), Reason::StoreFull, "The store is full: it answers 403 QuotaExceeded"),
        (403, error("AccessDenied"), Reason::StoreRefused, "The store answers 403 AccessDenied"),
        (401, error("internal secret"), Reason::StoreRefused, "The store answers 401 Unauthorized"),
        (307, String::new(), Reason::StoreRefused, "The store answers 307 Temporary Redirect"),
        (
            200,
            "internal secret".to_owned(),
            Reason::StoreRefused,
            "The store's reply is not that of an S3 server",
        ),
    ] {
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let reply = (StatusCode::from_u16(status).unwrap(), [("location", endpoint.clone())], body);
        let server =
            tokio::spawn(axum::serve(listener, axum::Router::new().fallback(async || reply)).into_future());
        let store = serde_json::from_value(
            json!({"endpoint": endpoint, "bucket": "b", "credentialsSecretName": "s"}),
        )
        .unwrap();
        let open = |credentials: &[(&str, &str)]| {
            Bucket::open(&store, &Key::new("ns", "demo"), &secret(credentials), &secret(&[("key", KEY)]))
        };
        let bucket = open(&[("accessKeyID", "a\n"), ("secretAccessKey", "b")]).unwrap();
        assert_eq!(upload(&bucket, name("a", 0), b"data").await, Err(Failure::new(reason, message)));
        assert_eq!(
            open(&[("accessKeyID", "a")]).err().unwrap().message,
            "Secret s has no entry secretAccessKey"
        );
        server.abort();
    }
}
