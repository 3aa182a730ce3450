# MySQL's image runs this once, on an empty volume.
MYSQL_PWD="$MYSQL_ROOT_PASSWORD" mysql --user=root <<SQL
CREATE USER zenml IDENTIFIED BY '$ZENML_DATABASE_PASSWORD';
GRANT ALL ON zenml.* TO zenml;
CREATE DATABASE mlflow COLLATE utf8mb4_bin;
CREATE USER mlflow IDENTIFIED BY '$MLFLOW_DATABASE_PASSWORD';
GRANT ALL ON mlflow.* TO mlflow;
SQL
