# A KubeadmConfig's spec with every setting that has a meaning under Ignition.
format: ignition
verbosity: 5
preKubeadmCommands: ["export A='{{ a }}'", "if true; then\n  echo b\nfi"]
postKubeadmCommands: [echo done]
joinConfiguration:
  nodeRegistration: {name: '${HOST}', criSocket: '{{- "b" -}}'}
files:
- {path: /text, owner: "core:wheel", permissions: "0640", content: "a + b%"}
- {path: /binary, owner: ":wheel", permissions: "0600", encoding: base64, content: "/w\nA="}
users:
- name: ops
  gecos: Operations
  groups: wheel, docker
  homeDir: /srv/ops
  shell: /bin/sh
  primaryGroup: users
  passwd: $6$hash
  lockPassword: false
  sudo: ALL=(ALL) NOPASSWD:ALL
  sshAuthorizedKeys: [ssh-ed25519 AAAA]
ntp: {enabled: true, servers: [a.example, b.example]}
diskSetup:
  partitions: [{device: /dev/sdb, layout: true, overwrite: true, tableType: gpt}]
  filesystems: [{device: /dev/sdb1, filesystem: ext4, label: etcd, overwrite: false, extraOpts: [-F]}]
mounts: [[etcd, /var/lib/etcd, noatime, nofail]]
ignition:
  containerLinuxConfig:
    additionalConfig: |
      ignition:
        config:
          append:
          - source: https://config.example/more.ign
            verification: {hash: {function: sha512, sum: abababababababababababababababababababababababababababababababababababababababababababababababababababababababababababababababab}}
        timeouts: {http_response_headers: 5, http_total: 0}
        security: {tls: {certificate_authorities: [{source: "data:,ca"}]}}
      storage:
        disks:
        - device: /dev/sdc
          wipe_table: true
          partitions:
          - {label: a, number: 1, start: 1MiB, size: 1.5GiB, type_guid: raid_partition}
          - {number: 2, size: 0, guid: 01234567-89ab-cdef-0123-456789abcdef}
        raid: [{name: md, level: 1, devices: [/dev/sdc1, /dev/sdc2], spares: 1, options: [--force]}]
        filesystems:
        - {name: data, mount: {device: /dev/md/md, format: xfs, wipe_filesystem: true, label: data, options: [-f]}}
        files:
        - {path: /inline, mode: 0600, user: {id: 500}, group: {name: core}, append: true, contents: {inline: a b}}
        - {path: /remote, filesystem: data, contents: {remote: {url: "https://f.example/a", compression: gzip}}}
        - {path: /empty, overwrite: false}
        directories: [{path: /folder}]
        links: [{path: /link, target: /inline, hard: true}]
      systemd:
        units:
        - {name: locksmithd.service, mask: yes}
        - {name: a.timer, enabled: false}
        - name: kubeadm.service
          dropins:
          - name: 10-more.conf
            contents: |
              [Service]
              # Comment
              ExecStartPre=/bin/echo \
                more
      networkd:
        units: [{name: 10-a.network, contents: "[Match]\nName=a\n", dropins: [{name: a.conf}]}]
      passwd:
        users: [{name: core, ssh_authorized_keys: [ssh-ed25519 BBBB], uid: 500, no_create_home: true}]
        groups: [{name: staff, gid: 600, system: true}]
