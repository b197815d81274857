# Stands in for a payment service.
echo "Refunded $(cat) to $RETINUE_USER."
