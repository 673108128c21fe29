# The roles that aws.yaml names, for CloudFormation. Ray's own give the workers none, and do not let the head pass one.
#
#     aws cloudformation deploy --region us-west-2 --stack-name spillover-roles --capabilities CAPABILITY_NAMED_IAM \
#         --template-file deploy/ray/aws-roles.yaml --parameter-overrides Bucket=my-bucket
#
# Leave the bucket out if the store is not S3. This template has not been deployed.
Parameters:
  Bucket:
    Type: String
    Default: ""
    Description: The bucket of the s3 store, if there is one

Conditions:
  HasBucket:
    Fn::Not: [{Fn::Equals: [{Ref: Bucket}, ""]}]

Resources:
  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - {Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: "sts:AssumeRole"}
      ManagedPolicyArns:  # to launch and end workers, as Ray's own role for the head may
        - Fn::Sub: arn:${AWS::Partition}:iam::aws:policy/AmazonEC2FullAccess
      Policies:
        - PolicyName: pass-the-workers-role
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - {Effect: Allow, Action: "iam:PassRole", Resource: {Fn::GetAtt: [WorkerRole, Arn]}}
  StorePolicy:
    Type: AWS::IAM::Policy
    Condition: HasBucket
    Properties:
      PolicyName: spillover-store
      Roles: [{Ref: HeadRole}, {Ref: WorkerRole}]
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: s3:ListBucket  # Without it, S3 answers 403 for a page that is missing.
            Resource:
              Fn::Sub: arn:${AWS::Partition}:s3:::${Bucket}
          - Effect: Allow
            Action: ["s3:GetObject", "s3:PutObject", "s3:DeleteObject"]
            Resource:
              Fn::Sub: arn:${AWS::Partition}:s3:::${Bucket}/*spillover-v1/*
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: spillover-head, Roles: [{Ref: HeadRole}]}
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: spillover-worker, Roles: [{Ref: WorkerRole}]}
