//! A company's intermediate CA, supplied with its root, under the real kubeadm and controller manager.

mod long {
    use std::fs;
    use std::path::Path;
    use std::process::Command;

    use crate::support::management;
    use crate::support::scratch::{Scratch, succeed};

    #[test]
    #[ignore = "takes a minute"]
    fn workers_join_a_cluster_whose_ca_comes_after_its_root() {
        management();
        let scratch = Scratch::new();
        let new_ca =
            "req -x509 -newkey rsa:2048 -nodes -days 3650 -addext keyUsage=keyCertSign,digitalSignature";
        for own in [
            "-subj /CN=root -keyout root.key -out root.crt",
            "-subj /CN=intermediate -keyout ca.key -out ca.crt -CA root.crt -CAkey root.key",
        ] {
            succeed(
                Command::new("openssl")
                    .args(new_ca.split(' ').chain(own.split(' ')))
                    .current_dir(&scratch.root),
            );
        }
        let bundle = ["root.crt", "ca.crt"].map(|name| fs::read_to_string(scratch.root.join(name)).unwrap());
        fs::write(scratch.root.join("bundle.crt"), bundle.concat()).unwrap();

        succeed(&mut scratch.sandbox("up --no-example"));
        let kubectl = |arguments: &str| scratch.kubectl_command(&scratch.dir.join("kubeconfig"), arguments);
        let create =
            "create secret generic demo-ca --from-file=tls.crt=bundle.crt --from-file=tls.key=ca.key";
        succeed(kubectl(create).current_dir(&scratch.root));
        succeed(
            kubectl("apply -f")
                .arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("config/samples/control-plane.yaml")),
        );
        // A worker's Node needs a certificate that the controller manager has signed.
        scratch.manage("wait cluster demo --for=jsonpath={.status.workers.availableReplicas}=2 --timeout=4m");
    }
}
