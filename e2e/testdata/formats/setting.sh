# A store remembers paths and addresses. So each script runs in namespaces of its own, in which they are always the same.
ip link set lo up
mount --bind . /mnt
cd /mnt
export COPPICE_DATA=/mnt/single COPPICE_KEY_FILE=/mnt/key COPPICE_KEEP_AUTOMATIC=0 COPPICE_TAKE_OVER_WAIT=1s AWS_EC2_METADATA_DISABLED=true

await() { until coppice status "$@" > /dev/null 2>&1; do kill -0 $! || exit; sleep 0.1; done; }
up() {
	coppice serve --bucket file:///mnt/bucket --s3 127.0.0.1:9000 "$@" 2>> server.log &
	await
}
down() { kill -"$1" $(jobs -p) && wait; }
cluster_up() {
	for node in a:1 b:2 c:3; do
		coppice serve --data ${node%:*} --node ${node%:*} --zone ${node%:*} --listen 127.0.0.1:700${node#*:} --cluster-key-file key \
			--peers a=127.0.0.1:7001,b=127.0.0.1:7002,c=127.0.0.1:7003 --bucket file:///mnt/cluster-bucket 2>> server.log &
	done
	await --data a
}
