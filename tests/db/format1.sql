-- A database of format 1, as release 0.1 writes it. Every later release must open it, so never edit this file.
PRAGMA application_id = 1414030434;
PRAGMA user_version = 1;
CREATE TABLE keys (
  id INTEGER PRIMARY KEY, problem TEXT NOT NULL, gpu TEXT NOT NULL, objective TEXT NOT NULL,
  UNIQUE (problem, gpu, objective));
CREATE TABLE configs (
  id INTEGER PRIMARY KEY, config TEXT NOT NULL, source_hash TEXT NOT NULL,
  UNIQUE (config, source_hash));
CREATE TABLE provenances (
  id INTEGER PRIMARY KEY, driver TEXT NOT NULL, compiler TEXT NOT NULL, vendor TEXT NOT NULL,
  command TEXT NOT NULL,
  UNIQUE (driver, compiler, vendor, command));
CREATE TABLE measurements (
  id INTEGER PRIMARY KEY, key_id INTEGER NOT NULL REFERENCES keys,
  config_id INTEGER NOT NULL REFERENCES configs, provenance_id INTEGER NOT NULL REFERENCES provenances,
  outcome TEXT NOT NULL, us REAL NOT NULL, reason TEXT NOT NULL, stored_at INTEGER NOT NULL);
CREATE INDEX measurements_by_key ON measurements (key_id);
CREATE TABLE cubins (hash TEXT PRIMARY KEY, image BLOB NOT NULL);
CREATE TABLE winners (
  key_id INTEGER PRIMARY KEY REFERENCES keys, config_id INTEGER NOT NULL REFERENCES configs,
  provenance_id INTEGER NOT NULL REFERENCES provenances, cubin_hash TEXT NOT NULL REFERENCES cubins,
  us REAL NOT NULL, noise REAL NOT NULL, candidates INTEGER NOT NULL, stored_at INTEGER NOT NULL);
CREATE TABLE baselines (
  key_id INTEGER NOT NULL REFERENCES winners, position INTEGER NOT NULL,
  name TEXT NOT NULL, us REAL NOT NULL, recipe TEXT NOT NULL,
  PRIMARY KEY (key_id, position)) WITHOUT ROWID;
CREATE TABLE general_kernels (
  key_id INTEGER PRIMARY KEY REFERENCES keys, config TEXT NOT NULL,
  cubin_hash TEXT NOT NULL REFERENCES cubins);

INSERT INTO keys VALUES
  (1, 'gemm:m=16,n=64,k=32,batch=1,dtype=f16,out=f16,layout=tn,epilogue=none', 'Example GPU', 'mixed');
INSERT INTO configs VALUES (1, 'example:tile_m=64', 'source'), (2, 'example:tile_m=128', 'source');
INSERT INTO provenances VALUES (1, '580.1 (CUDA 13.0)', 'NVRTC 13.0', 'cuBLAS 13.1.0', 'tilehound tune 16x64x32');
INSERT INTO measurements VALUES
  (1, 1, 1, 1, 'timed', 2.4, '', 1700000000), (2, 1, 2, 1, 'wrong', 0, 'the last row differs', 1700000000);
INSERT INTO cubins VALUES ('06b05ab6733a618578af5f94892f3950', x'616263');
INSERT INTO winners VALUES (1, 1, 1, '06b05ab6733a618578af5f94892f3950', 2.5, 0.01, 2, 1700000001);
INSERT INTO baselines VALUES (1, 0, 'cublas', 3, '');
